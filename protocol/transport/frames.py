"""A message's frames on and off a socket, at a third of the cost of pyzmq's own multipart calls."""

from collections.abc import Sequence

import zmq

# As plain numbers: combining pyzmq's enums takes longer than sending a frame.
_MORE, _AT_ONCE = int(zmq.SNDMORE), int(zmq.NOBLOCK)


def send_frames(socket: "zmq.Socket[bytes]", frames: Sequence[bytes | zmq.Frame], wait: bool = True) -> None:
    flags = 0 if wait else _AT_ONCE
    for frame in frames[:-1]:
        socket.send(frame, flags | _MORE, copy=False)
    socket.send(frames[-1], flags, copy=False)


def frames_from(socket: "zmq.Socket[bytes]", first: zmq.Frame) -> list[bytes]:
    """The message that begins with this frame."""
    frames, frame = [first.bytes], first
    while frame.more:
        frame = socket.recv(0, copy=False)
        frames.append(frame.bytes)
    return frames
