"""Edits of the Q and K weights, after which the same attention rounds better in the cache.

Most of a cache's error comes from a few large channels. Each edit multiplies a head's K by a
matrix, and its queries by one that undoes it:

    balance   exact; a gain for each rotary pair, and any matrix where RoPE does not turn
    fit       nearly exact; a learned matrix, which mixes channels that turn nearly alike
    factors   exact; a gain and an angle that put each pair on a fine part of fp8's grid
    sink      exact; with 4 bits, small gains and angles that make the first key round well

`--align` makes the exact ones, and `--fit` them all. find.py runs them, a layer at a time. What
varies is three values: the cache's `Rounding`, the `Form` that a layer's weights can take in, and
the `Store` that writes them back.
"""
