"""Words for JSON that does not parse."""

from json import JSONDecodeError

_SHOWN_CHARACTERS = 24


def json_fault(error: Exception) -> str:
    """Shows the text at the fault, in escapes, since a no-break space or a curly quote is hard to see."""
    if not isinstance(error, JSONDecodeError):
        return str(error)
    if not error.doc.strip():
        return "it is empty"
    found = error.doc[error.pos : error.pos + _SHOWN_CHARACTERS]
    return f"{error}, {f'at {found!a}' if found else 'where it ends'}"
