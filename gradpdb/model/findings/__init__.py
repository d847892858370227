"""What blame found, as typed data. `gradpdb.explain` is the only place that puts it into words.

- `finding`: the `Finding` itself, and the four sorts of thing that it is made of
- `values`: how a NaN or an inf was born, what became of it, and where it arrived
- `graphs`: graphs that were overwritten, freed or cut, and backward functions that raised
- `doubts`: why no line is blamed
- `remarks`: limits of the evidence, and what was done about the failure
"""
