"""Follow bad values outside the framework: into plain numbers, numpy, and checks that read them.

- `departures`: the log of bad values that left a framework
- `numpy_births`: bad values that plain numpy made
- `plain_values`: looking into variables without running the program's code
- `stops`: whether one of those made the program raise or exit
"""
