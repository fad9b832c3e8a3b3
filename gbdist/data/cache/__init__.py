"""Keeps what a pass over a `Dataset` gave, so that a later fit need not make it again."""
