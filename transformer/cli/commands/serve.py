"""`mindseq serve`"""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Iterator

from transformer.cli import flags
from transformer.cli.models import (
    load_translator,
    open_chosen_models,
    with_decoding_flags,
)
from transformer.decoding.options import search_options
from transformer.serving.limits import ServerLimits
from transformer.text.line_warnings import expecting_cut_outputs
from transformer.translation.open_engine import shared_card
from transformer.utils.errors import UserError
from transformer.utils.extras import import_extra

logger = logging.getLogger(__name__)

_KEY_VARIABLE = "MINDSEQ_API_KEY"
_LIMITS = {
    "body_bytes": "of a request; more gets 413",
    "texts": "in a request; more get 422",
    "beam": "that a request may ask for; more gets 422",
    "queue": "requests in hand; more get 503",
}
_MOST_BUFFERED = 2048  # connections that the system holds for us


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flag(parser, required=True)
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine alone")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 is any free one")
    parser.add_argument(
        "--api-key", metavar="KEY", help=f"default: {_KEY_VARIABLE}, which ps does not show"
    )
    group = parser.add_argument_group("limits")
    for name, summary in _LIMITS.items():
        flag, default = f"--max-{name.replace('_', '-')}", getattr(ServerLimits(), name)
        group.add_argument(flag, type=int, metavar="N", help=f"{summary} ({default:,})")
    flags.add_device_flags(parser)
    flags.add_decoding_flags(parser)


def run(options: argparse.Namespace) -> None:
    needed = ("uvicorn", "fastapi_offline", "prometheus_client")
    uvicorn, *_ = (import_extra(module, "serve", "serving") for module in needed)
    from transformer.serving.app import make_app

    api_key, stored = _api_key(options), open_chosen_models(options)
    card = with_decoding_flags(shared_card(stored), options)
    limits = _limits(options, search_options(card).beam)
    with _bound(options) as listener:  # first, so that a taken port shows at once
        translator = load_translator(options, stored)
        translator.card = card
        with expecting_cut_outputs():  # this only warms the model up
            translator.translate(["0"])
        app = make_app(translator, limits, api_key)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", backlog=_MOST_BUFFERED))
        # It takes both signals while it runs, and afterwards passes them on to these.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        with _explained(options):  # another may have bound it too, and been quicker to listen
            listener.listen(_MOST_BUFFERED)
        host, port = listener.getsockname()[:2]
        if not api_key and not host.startswith(("127.", "::1")):
            logger.warning("Whoever reaches this machine can use it. Set %s.", _KEY_VARIABLE)
        logger.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        server.run([listener])


def _api_key(options: argparse.Namespace) -> str | None:
    key = os.environ.get(_KEY_VARIABLE) if options.api_key is None else options.api_key
    if key is not None and not key.strip():
        raise UserError(
            f"the API key is empty. Give one, or leave out --api-key and {_KEY_VARIABLE}."
        )
    return key and key.strip()


def _limits(options: argparse.Namespace, usual_beam: int) -> ServerLimits:
    given = {name: getattr(options, f"max_{name}") for name in _LIMITS}
    limits = ServerLimits(beam=max(ServerLimits().beam, usual_beam))
    limits = limits._replace(**{name: one for name, one in given.items() if one is not None})
    if min(limits) < 1:
        raise UserError("each limit should be at least 1.")
    if limits.beam < usual_beam:
        raise UserError(f"--max-beam is below the default beam, {usual_beam}. Lower --beam too.")
    return limits


def _bound(options: argparse.Namespace) -> socket.socket:
    with _explained(options):
        if not 0 <= options.port < 2**16:
            raise OSError("a port is from 0 to 65535")
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        return listener


@contextlib.contextmanager
def _explained(options: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"cannot listen on {options.host}:{options.port}: {cause}. Change --host or --port."
        ) from error
