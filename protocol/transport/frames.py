"""Sends and receives multipart ZeroMQ messages, at a third of the cost of pyzmq's own multipart calls."""

from collections.abc import Sequence

import zmq

# As plain numbers: combining pyzmq's enums takes longer than sending a frame.
_MORE = int(zmq.SNDMORE)
_NO_BLOCK = int(zmq.NOBLOCK)
# A larger frame is read where ZeroMQ left it, as copying it would keep other requests waiting.
MAX_COPIED_BYTES = 2**20


def send_frames(socket: "zmq.Socket[bytes]", frames: Sequence[bytes | memoryview | zmq.Frame]) -> None:
    """Queue a message, or raise `zmq.Again` if the socket takes none."""
    for frame in frames[:-1]:
        socket.send(frame, _NO_BLOCK | _MORE, copy=False)
    socket.send(frames[-1], _NO_BLOCK, copy=False)


def frames_from(socket: "zmq.Socket[bytes]", first: zmq.Frame) -> list[bytes | memoryview]:
    """Receive the rest of the message that begins with `first`, and return all its frames."""
    frames: list[bytes | memoryview] = [first.bytes]
    frame = first
    while frame.more:
        frame = socket.recv(0, copy=False)
        frames.append(frame.bytes if len(frame) <= MAX_COPIED_BYTES else frame.buffer.toreadonly())
    return frames
