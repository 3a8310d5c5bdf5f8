"""SGLang's routes that start and stop torch's profiler on every rank."""

import tempfile
import time
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from ledgerserve.frontend.body import refuse_unsupported
from ledgerserve.frontend.limits import Count, Unsupported
from ledgerserve.protocol.control import Controller, SetProfile
from ledgerserve.protocol.errors import RequestError
from ledgerserve.protocol.maintenance import Profile
from ledgerserve.server.wire import read_body, takes

DEFAULT_STEPS, MAX_STEPS = 1000, 10_000  # A trace grows in memory until it is written.

_Steps = Count | Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,9}$")]  # SGLang's bench_serving sends text.
_Name = Annotated[str, msgspec.Meta(pattern=r"^[^/\x00-\x1f]*$", max_length=100)]


class ProfileRequest(msgspec.Struct):
    output_dir: Annotated[str, msgspec.Meta(max_length=4096)] | None = None
    profile_prefix: _Name | None = None
    profile_id: _Name | None = None
    start_step: _Steps | None = None
    num_steps: _Steps | None = None
    activities: list[Literal["CPU", "GPU"]] | None = None
    with_stack: bool | None = None
    record_shapes: bool | None = None
    profile_by_stage: Unsupported = None
    profile_stages: Unsupported = None
    merge_profiles: Unsupported = None
    detailed_annotations: Unsupported = None

    def job(self) -> Profile:
        refuse_unsupported(self)
        if (steps := int(self.num_steps or 0) or DEFAULT_STEPS) > MAX_STEPS:
            raise RequestError(f"`num_steps` is {steps}, and the limit is {MAX_STEPS}. Lower it.", "num_steps")
        name = f"{self.profile_prefix or 'ledgerserve'}-{self.profile_id or time.time()}"
        stem, activities = (
            Path(self.output_dir or tempfile.gettempdir()).absolute() / name,
            self.activities or ["CPU", "GPU"],
        )
        options = "CPU" in activities, "GPU" in activities, bool(self.with_stack), bool(self.record_shapes)
        return Profile(steps, int(self.start_step or 0), str(stem), *options)


def profiling_router(controller: Controller) -> APIRouter:
    router = APIRouter(tags=["admin"])

    @router.get("/start_profile", response_class=PlainTextResponse)
    @router.post("/start_profile", openapi_extra=takes(ProfileRequest), response_class=PlainTextResponse)
    async def start_profile(request: Request) -> Response:
        """Records the next steps. A profile that is under way is written first."""
        job = (await read_body(request, ProfileRequest)).job()
        await controller.admin(SetProfile(job))
        return PlainTextResponse(f"Profiling up to {job.steps} steps, into {job.stem}-rank-N.trace.json.gz\n")

    @router.get("/stop_profile", response_class=PlainTextResponse)
    @router.post("/stop_profile", response_class=PlainTextResponse)
    async def stop_profile() -> Response:
        """Answers once the traces are written."""
        await controller.admin(SetProfile(Profile(0)))
        return PlainTextResponse("Profiling has stopped.\n")

    return router
