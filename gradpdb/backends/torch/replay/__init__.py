"""The one way to capture a call, run it again, and leave no trace.

`calls` keeps a call's arguments and modes. `reach` finds the objects that it can change, with the
help of `sorts` and `named`; `object_state` and `random_state` save them and put them back.
`isolation` joins these to `write_journal`, for a run in the midst of the program. Importing this
switches nothing on.
"""
