"""A vision tower that only checks what it is asked, and takes time."""

from ledgerserve.protocol.errors import Failure
from ledgerserve.protocol.inputs import Image
from ledgerserve.protocol.step import StepPlan, StepResult, TowerShape
from ledgerserve.simulator.violation import require

SECONDS_PER_WORK = 0.01


class FakeTower:
    def __init__(self, shape: TowerShape) -> None:
        self.shape = shape
        self.begun: list[bytes] = []  # The digest of each image that it was given.
        self._kept: dict[bytes, tuple[int, int]] = {}  # By digest: its tokens, and the stages that it has passed.

    def wipe(self) -> None:
        self._kept.clear()

    def run(self, plan: StepPlan, images: list[tuple[Image, ...]], result: StepResult, *, fails: bool) -> None:
        """`images` are by row."""
        kept, stages = self._kept, len(self.shape.stages)
        for digest in plan.dropped_images:
            kept.pop(digest, None)
        for own, start, count in zip(images, plan.starts, plan.counts, strict=True):
            for image in (image for image in own if image.position < start + count and start < image.end):
                require(kept.get(image.digest) == (image.tokens, stages), "a row lacks an image")
                require(image.end <= start + count or not self.shape.whole, "a row ends inside an image")
        for encode in plan.encodes:
            image = encode.image
            require(kept.get(image.digest, (0, 0))[1] == encode.first, "the tower skips or repeats a stage")
            require(bool(image.pixels) == (encode.first == 0), "pixels must come once, for the first stage")
            self.begun += [image.digest] * (encode.first == 0)
            kept[image.digest] = image.tokens, encode.end
            work = sum(self.shape.work(stage, image.tokens) for stage in range(encode.first, encode.end))
            result.encode_seconds += SECONDS_PER_WORK * work
        require(sum(tokens for tokens, _ in kept.values()) <= self.shape.capacity, "the tower keeps too much")
        require(sum(done < stages for _, done in kept.values()) <= 1, "two images are half done")
        if fails:
            result.encode_failure = Failure("injected")
            for encode in plan.encodes:
                del kept[encode.image.digest]
