# Any POPGym task of memory, observed with the previous action. It needs the popgym extra.
id: RepeatPreviousEasy
suite: popgym
