"""Tests of bench/peers that need no GPU. Run `python3 -m unittest` in bench/."""
