"""Edits of the Q and K weights, after which the same attention rounds better to fp8.

fp8's error grows with a value's size, and most of it comes from a few large channels. Each edit
multiplies a head's K by a matrix, and its queries by one that undoes it:

    balance   exact; any matrix, in the channels that RoPE does not turn
    fit       nearly exact; a learned matrix, which mixes channels that turn nearly alike
    factors   exact; a gain and an angle for each rotary pair

`--align` makes the two exact ones, and `--fit` all three. find.py runs them, a layer at a time.
"""
