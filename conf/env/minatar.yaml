# MinAtar: asterix, breakout, freeway, seaquest or space_invaders. It needs the minatar extra.
id: breakout
suite: minatar
