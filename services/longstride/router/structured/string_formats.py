"""Regexes for JSON Schema's string formats. llguidance applies its own only to quoted strings."""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_MONTH_AND_DAY = (
    "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
)
_DATE = f"([0-9]{{4}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_HOUR_AND_MINUTE})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[a-zA-Z0-9!#$%&'*+\/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = f"{_HEX}{{1,4}}"
_URI_CHARACTER = rf"([a-zA-Z0-9._~!$&'()*+,;=:@\/?-]|%{_HEX}{{2}})"


def _amounts(units: str) -> str:
    """Match a duration's amounts of one or more of `units`, in their order."""
    options = (
        f"[0-9]+{unit}" + "".join(f"([0-9]+{later})?" for later in units[index + 1 :])
        for index, unit in enumerate(units)
    )
    return f"({'|'.join(options)})"


def _groups(max_count: int) -> str:
    """Match up to `max_count` groups of an IPv6 address."""
    return f"({_GROUP}(:{_GROUP}){{0,{max_count - 1}}})?" if max_count else ""


_IPV6 = "|".join(
    [f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]
)

STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_amounts('YMD')}(T{_amounts('HMS')})?|T{_amounts('HMS')}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(\/\/\[({_IPV6})\])?{_URI_CHARACTER}*(#{_URI_CHARACTER}*)?",
}
