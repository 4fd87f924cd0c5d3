"""Gymnasium's spaces: recording and comparing them, and converting their values to and from a policy's."""
