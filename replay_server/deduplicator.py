"""Deduplication: clients send unanswered messages again, and each must be stored only once."""

from bisect import insort

from protocol.transport.wire import MAX_OUTSTANDING

MAX_CLIENTS = 20_000


class Deduplicator:
    """Remembers the last MAX_OUTSTANDING message numbers that each client had stored.

    The highest number alone would not do: a lost message may be sent again after a later one has arrived.
    """

    def __init__(self) -> None:
        self.numbers: dict[str, list[int]] = {}  # each list is sorted; the least recent client comes first

    def has(self, client: str, number: int) -> bool:
        """Whether this message was stored. One that is older than a full list counts as stored."""
        numbers = self.numbers.get(client, [])
        return number in numbers or (len(numbers) == MAX_OUTSTANDING and number < numbers[0])

    def add(self, client: str, number: int) -> None:
        if not client or self.has(client, number):  # a client without an id does not retry
            return
        numbers = self.numbers.pop(client, [])
        insort(numbers, number)
        self.numbers[client] = numbers[-MAX_OUTSTANDING:]
        if len(self.numbers) > MAX_CLIENTS:
            del self.numbers[next(iter(self.numbers))]
