# Any PettingZoo env, parallel or turn-based: a registered id, module:Id, or module:factory. Its agents share one policy.
id: ???
backend: pettingzoo
