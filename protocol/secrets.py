"""Secrets among a run's settings: read from environment variables, and masked in all that leaves config.toml."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

MASK = "***"
# A value `{ __env__ = "NAME" }` stands for that environment variable. Settings and files hold it as it was written.
VARIABLE = "__env__"
SECRET_WORD = (
    r"(?:token|secret|password|passwd|passphrase|credentials?|authorization|(?<![a-z])auth|cookies?"
    r"|(?:api|access|private|secret|auth|license|signing|encryption)[_-]?key)"
)
MIN_LENGTH = 6  # a shorter value is not searched for in text, where it would match by chance
_SECRET_NAME = re.compile(rf"{SECRET_WORD}$", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)([^/\s]+)(?=@)")
# As in a URL's query, a command line or a connection string.
_ASSIGNED = re.compile(rf"""({SECRET_WORD}=)([^\s&;,'"{{)]+)""", re.IGNORECASE)
# As in a dict that an exception prints, or a line of TOML.
_QUOTED = re.compile(rf"""({SECRET_WORD}(?:["']:|["']?\s*=)\s*)(["']).*?(\2|$)""", re.IGNORECASE | re.MULTILINE)
_SECRET_FLAG = re.compile(rf"--[\w-]*{SECRET_WORD}", re.IGNORECASE)
_REST_OF_WORD = re.compile(rf"""({SECRET_WORD}["']?\s*=).*""", re.IGNORECASE | re.DOTALL)

_known: set[str] = set()  # the secrets that this process has met
_from_variables: set[str] = set()  # those of them that are secret under any name


def is_variable(value: Any) -> bool:
    return isinstance(value, Mapping) and VARIABLE in value


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each plain value and each variable in nested tables and lists, with its dotted key."""
    if isinstance(value, Mapping) and not is_variable(value):
        for name, item in value.items():
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, key)
    else:
        yield key, value


def _is_secret(name: Any, value: Any) -> bool:
    return bool(_SECRET_NAME.search(str(name))) and not (
        is_variable(value) or all(isinstance(one, bool | None) for _, one in leaves(value))
    )


def redacted(value: Any) -> Any:
    """Nested tables and lists, with MASK for what is named like a secret, a URL's login, a variable's text."""
    if isinstance(value, dict):
        return {name: MASK if _is_secret(name, item) else redacted(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    if not isinstance(value, str):
        return value
    return MASK if value in _from_variables else _ASSIGNED.sub(rf"\1{MASK}", _URL_LOGIN.sub(MASK, value))


def has_secrets(value: Any) -> bool:
    return repr(list(leaves(redacted(value)))) != repr(list(leaves(value)))  # as text, so that nan equals nan


def masked_key(settings: Any) -> str:
    """The dotted key of the first value that `redacted` has masked, or ""."""
    for key, value in leaves(settings):
        if isinstance(value, str) and MASK in value:
            unmasked = {key: value.replace(MASK, "-")}
            if redacted(unmasked) == {key: value}:
                return key
    return ""


def redacted_text(text: str) -> str:
    """A message or a traceback, without the secrets that this process has met, or any that is named as one."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _QUOTED.sub(rf"\1\2{MASK}\3", _URL_LOGIN.sub(MASK, text))


def redacted_command(words: list[str]) -> list[str]:
    """A command line with its secrets masked. Where a value ends is not known, so the rest of its word goes too."""
    masked: list[str] = []
    for word in words:
        if masked and _SECRET_FLAG.fullmatch(masked[-1]):
            masked.append(MASK)
        else:
            masked.append(_REST_OF_WORD.sub(rf"\1{MASK}", redacted_text(word)))
    return masked


def with_secrets(masked: Any, whole: Any) -> Any:
    """`masked`, with each part that differs from `whole` only by its masks taken from there."""
    if masked in (MASK, redacted(whole)):
        return whole
    if isinstance(masked, dict) and isinstance(whole, dict):
        return {name: with_secrets(item, whole[name]) if name in whole else item for name, item in masked.items()}
    return masked


def note_secrets(settings: Any) -> None:
    """Have `redacted_text` mask the secrets in these nested tables and lists, wherever they turn up."""
    for key, value in leaves(settings):
        if any(_is_secret(name, value) for name in key.split(".")):
            _note(str(value))
        elif isinstance(value, str):
            _note(*(login.partition(":")[2] or login for login in _URL_LOGIN.findall(value)))
            _note(*(secret for _, secret in _ASSIGNED.findall(value)))


def note_variable(text: str) -> None:
    """Have a variable's text masked, under whatever name it turns up."""
    _note(text)
    _from_variables.update(_known & {text})


def _note(*secrets: str) -> None:
    for secret in secrets:
        if len(secret) >= MIN_LENGTH:
            _known.update((secret, repr(secret)[1:-1]))
