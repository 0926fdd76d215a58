# One policy learns tic-tac-toe by self-play. It needs the pettingzoo extra.
id: classic/tictactoe-v3
backend: pettingzoo
