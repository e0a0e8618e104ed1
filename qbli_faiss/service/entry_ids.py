"""Entry ids in URLs. An id from a file name that is not UTF-8 is percent-encoded as that name's bytes."""

from typing import Annotated
from urllib.parse import parse_qsl, unquote

from fastapi import Depends, Request
from starlette.convertors import PathConvertor, register_url_convertor

REPLACEMENT_CHARACTER = "\ufffd"  # what the server and Starlette decode such bytes to


class EntryIdConvertor(PathConvertor):
    """Matches any entry id in a URL path."""

    regex = r"[\s\S]+"  # The `path` convertor does not match a newline.


register_url_convertor("qbli_id", EntryIdConvertor())


async def _decode_path_id(id: str, request: Request) -> str:
    if REPLACEMENT_CHARACTER not in id or not (raw_path := request.scope.get("raw_path")):
        return id
    return "/".join(unquote(raw_path, errors="surrogateescape").split("/")[-1 - id.count("/") :])


async def _decode_cursor(request: Request, after: str | None = None) -> str | None:
    if after is None or REPLACEMENT_CHARACTER not in after:
        return after
    query: str = request.scope["query_string"].decode("latin-1")
    return dict(parse_qsl(query, errors="surrogateescape"))["after"]


PathId = Annotated[str, Depends(_decode_path_id)]
Cursor = Annotated[str | None, Depends(_decode_cursor)]
