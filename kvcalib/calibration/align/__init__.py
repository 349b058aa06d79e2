"""Alignment: edit the Q and K weights so that the same function rounds better to fp8.

Read a rotary pair of channels as one complex number. Multiplying K's by a factor c, and Q's by
1 / conj(c), commutes with RoPE and leaves every attention score as it was. It does move large,
nearly constant channels onto finer parts of the fp8 grid. We call such a factor a turn.
"""
