"""The built-in algorithms. Each implements the `Algorithm` interface of `protocol.interfaces.algorithm`."""
