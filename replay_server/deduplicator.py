"""Which numbered messages have been stored, so that a retry is stored once."""

from bisect import insort

from protocol.transport.wire import MAX_OUTSTANDING

MAX_CLIENTS = 20_000


class Deduplicator:
    """A set for each client, not a high-water mark: a lost message may come again after a later one."""

    def __init__(self) -> None:
        self.numbers: dict[str, list[int]] = {}

    def has(self, client: str, number: int) -> bool:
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
