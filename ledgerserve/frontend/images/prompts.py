"""Tokenizes a prompt that has images, and finds each one's place in it."""

from array import array
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from ledgerserve.architectures.vision.spec import VisionSpec
from ledgerserve.frontend import limits
from ledgerserve.frontend.generation import Generation
from ledgerserve.frontend.images.files import read_file
from ledgerserve.frontend.images.marks import split_at_marks
from ledgerserve.frontend.images.pictures import Picture, Pictures
from ledgerserve.frontend.prepare import Preparer
from ledgerserve.frontend.quota import current_account
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError
from ledgerserve.protocol.inputs import Image, Inputs, without_pixels


class ImagePrompts:
    def __init__(self, spec: VisionSpec, tokenizer: Tokenizer) -> None:
        self._wording, self._most_tokens = spec.wording, spec.most_tokens
        self._tokenizer, self._pictures = tokenizer, Pictures(spec)
        [self._token] = self._ids(spec.wording.token)

    def close(self) -> None:
        self._pictures.close()

    async def inputs(
        self,
        request: Generation,
        preparer: Preparer,
        encode: Callable[[str], Awaitable["array[int]"]],
        *,
        only_counted: bool,
    ) -> Inputs:
        """A chat's prompt has marks. Any other has the model's placeholder for each image, in order."""
        if not isinstance(request.prompt, str):
            return self._of_ids(request, array("i", request.prompt), await self._read(request, preparer, only_counted))
        texts, numbers = self._split(request, request.prompt)
        pictures, token, text = await self._read(request, preparer, only_counted), self._wording.token, texts[0]
        tiles: list[Image | None] = [None] * text.count(token)  # One that a user has typed stays a plain token.
        for number, after in zip(numbers, texts[1:], strict=True):
            text += self._wording.written(*pictures[number].grid) + after
            tiles += [*pictures[number].tiles, *[None] * after.count(token)]
        return self._expanded(await encode(text), tiles, request.name("prompt"))

    def _split(self, request: Generation, prompt: str) -> tuple[list[str], list[int]]:
        placeholder, (texts, numbers) = self._wording.placeholder, split_at_marks(prompt)
        if not numbers:
            texts = prompt.split(placeholder)
            self._check_count(request, len(texts) - 1)
            return texts, list(range(len(request.images)))
        return [*(text.removesuffix(placeholder) for text in texts[:-1]), texts[-1]], numbers

    def _check_count(self, request: Generation, placeholders: int) -> None:
        if placeholders != len(request.images):
            raise RequestError(
                f"`{request.name('prompt')}` has {placeholders} placeholders for {len(request.images)} images. "
                f"Write {self._wording.placeholder} once for each.",
                request.name("prompt"),
            )

    async def _read(self, request: Generation, preparer: Preparer, only_counted: bool) -> list[Picture]:
        """One by one, so that it ends at the first that is too much."""
        pictures, tokens, share = [], 0, current_account().images
        for source in request.images:
            with share.reserved(len(data := await read_file(source, preparer.config))):
                picture = await self._pictures.decode(data, source)
            tokens += sum(tile.tokens for tile in picture.tiles)
            if only_counted:
                pictures.append(picture._replace(tiles=list(without_pixels(picture.tiles))))
                continue
            if tokens > preparer.max_tokens:
                raise preparer.too_long(f"at least {tokens}", preparer.max_tokens, request.name("prompt"))
            assert all(tile.tokens <= self._most_tokens for tile in picture.tiles), "an image exceeds the tower's plan"
            if share.held + picture.size > limits.MAX_REQUEST_IMAGE_BYTES:
                most = limits.MAX_REQUEST_IMAGE_BYTES >> 20
                raise RequestError(f"Decoded, the images take more than {most} MiB. Send fewer.", source.param)
            share.reserve(picture.size)
            pictures.append(picture)
        return pictures

    def _of_ids(self, request: Generation, ids: "array[int]", pictures: list[Picture]) -> Inputs:
        """They have a placeholder for each image, or all of its tokens, as transformers' processor leaves them."""
        tiles = [tile for picture in pictures for tile in picture.tiles]
        if ids.count(self._token) == sum(tile.tokens for tile in tiles) > len(pictures):
            images, end = [], 0
            for tile in tiles:
                images.append(image := replace(tile, position=ids.index(self._token, end)))
                if ids[image.position : (end := image.end)].count(self._token) != tile.tokens:
                    message = f"In `{request.name('prompt')}`, the runs of {self._wording.token} do not fit the images."
                    raise RequestError(
                        f"{message} Give one placeholder for each, and the server writes them.", request.name("prompt")
                    )
            return Inputs(ids, images=tuple(images))
        placeholder = self._ids(self._wording.placeholder)
        starts = [
            at for at, id in enumerate(ids) if id == placeholder[0] and ids[at : at + len(placeholder)] == placeholder
        ]
        self._check_count(request, len(starts))
        for start, picture in reversed(list(zip(starts, pictures, strict=True))):
            ids[start : start + len(placeholder)] = self._ids(self._wording.written(*picture.grid))
        return self._expanded(ids, tiles, request.name("prompt"))

    def _ids(self, text: str) -> "array[int]":
        return array("i", self._tokenizer.encode(text, add_special_tokens=False))

    def _expanded(self, ids: "array[int]", tiles: Sequence[Image | None], param: str) -> Inputs:
        """`ids` have the token once for each of `tiles`."""
        if ids.count(self._token) != len(tiles):
            raise RequestError(
                f"The tokenizer does not keep each {self._wording.token} in `{param}` as a token.", param
            )
        tokens, images, done = array("i"), [], 0
        for tile in tiles:
            at = ids.index(self._token, done)
            tokens += ids[done:at]
            if tile:
                images.append(replace(tile, position=len(tokens)))
            tokens += ids[at : (done := at + 1)] * (tile.tokens if tile else 1)
        return Inputs(tokens + ids[done:], images=tuple(images))
