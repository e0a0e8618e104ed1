"""Routes that enforce their own access level, body limit and admission control.

Nothing here inspects `scope["path"]`: Starlette strips `root_path` only at a `/` boundary, so a test on the
raw path can disagree with the router.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, get_origin, override

from fastapi import Depends, FastAPI, Form, Request, params
from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from qbli_faiss.deadline import deadline_scope
from qbli_faiss.service.auth import AccessLevel, Authorizer
from qbli_faiss.service.request_body import BodyReceiver
from qbli_faiss.service.scheduling import AdmissionController

MAX_JSON_BYTES = 1 << 22
MULTIPART = Form(media_type="multipart/form-data")

type Endpoint = Callable[..., Any]


@dataclass(frozen=True)
class RoutePolicy:
    """The checks that run before a route reads the request body."""

    authorizer: Authorizer
    access_level: AccessLevel
    max_body_bytes: int
    admission_controller: AdmissionController
    bypass_admission: bool


class ProtectedRoute(APIRoute):
    """A route that enforces a `RoutePolicy`."""

    def __init__(self, path: str, endpoint: Endpoint, policy: RoutePolicy, **route_options: Any) -> None:
        self._policy = policy
        dependencies = [Depends(self._reject_repeated_form_fields)]
        if policy.access_level in (AccessLevel.READ, AccessLevel.WRITE):
            dependencies.append(Depends(self._reject_unknown_query_parameters))
        super().__init__(path, endpoint, dependencies=dependencies, **route_options)
        self._query_parameter_names = {
            field.alias
            for field in get_flat_params(self.dependant)
            if isinstance(field.field_info, params.Query)
        }

    @override
    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        # These checks cannot be dependencies, which FastAPI runs only after it has parsed the body.
        policy = self._policy
        policy.authorizer.authorize_request(scope, policy.access_level)
        with (
            deadline_scope(None) as deadline,
            closing(
                BodyReceiver(scope, receive, policy.max_body_bytes, policy.admission_controller, deadline)
            ) as receiver,
        ):
            if not policy.bypass_admission:
                policy.admission_controller.require_capacity()
            try:
                await super().handle(scope, receiver.receive_message, send)
            finally:
                deadline.cancel()  # If the task was cancelled, its job is still running.

    async def _reject_unknown_query_parameters(self, request: Request) -> None:
        """FastAPI would ignore a misspelled filter, or an option that belongs in the body."""
        for name in request.query_params:
            if name not in self._query_parameter_names:
                raise HTTPException(422, f"{name:.80}: this route has no such query parameter")

    async def _reject_repeated_form_fields(self, request: Request) -> None:
        """Reject a repeated single-valued field, of which FastAPI would keep only the last value."""
        if not (self.body_field and isinstance(self.body_field.field_info, params.Form)):
            return
        model_fields = getattr(self.body_field.field_info.annotation, "model_fields", {})
        list_fields = {name for name, field in model_fields.items() if get_origin(field.annotation) is list}
        form = await request.form()
        for name, value_count in Counter(name for name, _ in form.multi_items()).items():
            if value_count > 1 and name not in list_fields:
                raise HTTPException(422, f"{name:.80}: expected one value, received {value_count}")


@dataclass(frozen=True)
class RouteRegistry:
    """Adds routes to `app`. `ServiceMiddleware` rejects requests for a route that was added otherwise."""

    app: FastAPI
    authorizer: Authorizer
    admission_controller: AdmissionController
    max_upload_bytes: int

    def register_route(
        self,
        method: str,
        path: str,
        access_level: AccessLevel,
        *,
        is_upload: bool = False,
        bypass_admission: bool = False,
        **route_options: Any,
    ) -> Callable[[Endpoint], Endpoint]:
        """Return a decorator that adds its endpoint as a route. `route_options` are passed to `APIRoute`."""
        max_body_bytes = self.max_upload_bytes if is_upload else MAX_JSON_BYTES
        policy = RoutePolicy(
            self.authorizer, access_level, max_body_bytes, self.admission_controller, bypass_admission
        )
        route_options["responses"] = self.app.router.responses | route_options.get("responses", {})

        def add_route(endpoint: Endpoint) -> Endpoint:
            self.app.routes.append(ProtectedRoute(path, endpoint, policy, methods=[method], **route_options))
            return endpoint

        return add_route
