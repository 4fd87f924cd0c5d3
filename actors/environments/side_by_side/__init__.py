"""`actors.concurrent`: copies of an environment that wait side by side, each in a process of its own.

There a copy has a main thread, globals and random generators to itself, which it would not have in a thread.
"""
