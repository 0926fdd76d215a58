# Any PettingZoo parallel env: a registered id, module:Id, or module:factory. Its agents share one policy.
id: ???
backend: pettingzoo
