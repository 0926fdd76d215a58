# Three agents learn to cover three landmarks. It needs the pettingzoo extra.
id: mpe2:mpe/simple_spread-v4
backend: pettingzoo
