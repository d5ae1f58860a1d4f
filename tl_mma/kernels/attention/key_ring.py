"""Rows that threads gather into shared memory, from a cache that may be paged."""

import operator
from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.attention.shares import Piece
from tl_mma.kernels.attention.tensors import VECTOR_ELEMENTS, Tensors
from tl_mma.schedules.attention_config import AttentionConfig

Expr = Any


class Gather:
    """Eight adjacent threads copy a row of a tile, 128 bytes at a time. On NVIDIA's chips they do not wait for it."""

    LANES = 8

    def __init__(self) -> None:
        self.is_asynchronous = not tl_mma.current_target().is_amd
        self.rows_a_pass = T.get_thread_extent() // self.LANES

    def passes(self, rows: int) -> Any:
        return T.unroll(rows // self.rows_a_pass)

    def row(self, number: Expr) -> Expr:
        """This thread's row in a pass."""
        return number * self.rows_a_pass + T.get_thread_binding() // self.LANES

    @tl_mma.method
    def copy_row(
        self,
        source: Any,
        place: tuple[Expr, ...],
        tile: Any,
        row: tuple[Expr, ...],
        exists: Expr,
        evict: str = "normal",
    ) -> None:
        """tile[*row] = source[*place], with zeros past the source's width, or throughout unless the row `exists`."""
        for chunk in T.unroll(tile.shape[-1] // (self.LANES * VECTOR_ELEMENTS)):
            column = (chunk * self.LANES + T.get_thread_binding() % self.LANES) * VECTOR_ELEMENTS
            is_read = T.And(exists, column < source.shape[-1])
            if self.is_asynchronous:
                tl_mma.copy_async(source[(*place, column)], tile[(*row, column)], is_read, evict=evict)
            else:
                for i in T.vectorized(VECTOR_ELEMENTS):
                    tile[(*row, column + i)] = T.if_then_else(
                        is_read, source[(*place, column + i)], T.cast(0, tile.dtype)
                    )

    @tl_mma.method
    def close_group(self) -> None:
        if self.is_asynchronous:
            T.ptx_commit_group()

    @tl_mma.method
    def wait(self, pending_groups: int) -> None:
        if self.is_asynchronous:
            T.ptx_wait_group(pending_groups)


class KeyRing:
    """Tiles of one head's keys and values, loaded `stages - 1` steps before they are used, from piece to piece."""

    def __init__(self, tensors: Tensors, page_keys: int, config: AttentionConfig, kv_head: Expr, piece: Piece) -> None:
        """The ring uses up `piece`, which runs ahead of the one that is being multiplied."""
        self.tensors, self.page_keys, self.config, self.kv_head, self.piece = tensors, page_keys, config, kv_head, piece
        self.gather = Gather()
        self.instruction = config.instruction or tl_mma.current_target().families[0]
        shape = config.stages, config.tile_keys, tensors.padded_size
        self.keys, self.values = T.alloc_shared(shape, tensors.K.dtype), T.alloc_shared(shape, tensors.V.dtype)
        self.stage = T.alloc_var(T.int32, 0)  # the next to be filled, which is also the next to be used
        if page_keys:
            self.pages = T.alloc_local((config.tile_keys // self.gather.rows_a_pass,), T.int32)

    @tl_mma.method
    def fill(self) -> None:
        self._look_up_pages()
        for _ in T.serial(self.config.stages - 1):
            self._fetch()

    @tl_mma.method
    def advance(self, after_other_copies: Expr) -> Expr:
        """Refill the stage that the step before used, and wait for this step's, which it returns.

        `after_other_copies` says that a group of the caller's was closed since the last step, and must arrive too.
        """
        self._fetch()
        self.gather.wait(self.config.stages - 1)
        if self.config.stages > 2 and after_other_copies:
            self.gather.wait(1)
        if self.instruction.startswith(("wgmma", "tcgen05")):  # they read through the asynchronous proxy
            T.fence_proxy_async()
            T.sync_threads()
        return self.stage[0]

    @tl_mma.method
    def _fetch(self) -> None:
        tensors, gather, piece = self.tensors, self.gather, self.piece
        evict = "first" if self.config.stream_keys else "normal"
        if piece.steps[0] > 0:
            for number in gather.passes(self.config.tile_keys):
                key = T.alloc_var(T.int32, piece.first_key[0] + gather.row(number))
                if self.page_keys:
                    page = T.alloc_var(T.int32, T.max(T.min(self.pages[number], tensors.K.shape[0] - 1), 0))
                    place = page, self.kv_head, _unsigned(operator.mod, key, self.page_keys)
                else:
                    place = piece.batch[0], self.kv_head, key
                row = self.stage[0], gather.row(number)
                gather.copy_row(tensors.K, place, self.keys, row, key < piece.length[0], evict)
                gather.copy_row(tensors.V, place, self.values, row, key < piece.length[0], evict)
            piece.first_key[0] += piece.stride
            piece.steps[0] -= 1
            if piece.steps[0] == 0:
                piece.move_on()
            self._look_up_pages()
        gather.close_group()
        self.stage[0] = (self.stage[0] + 1) % self.config.stages

    @tl_mma.method
    def _look_up_pages(self) -> None:
        """A step early, so that no copy waits for its address."""
        if self.page_keys and self.piece.steps[0] > 0:
            for number in self.gather.passes(self.config.tile_keys):
                key = self.piece.first_key[0] + self.gather.row(number)
                entry = T.alloc_var(T.int32, _unsigned(operator.floordiv, key, self.page_keys))
                self.pages[number] = self.tensors.Pages[
                    self.piece.batch[0], T.min(entry, self.tensors.Pages.shape[1] - 1)
                ]


def _unsigned(divide: Any, key: Expr, page_keys: int) -> Expr:
    return divide(T.cast(key, T.uint32), T.uint32(page_keys)).astype(T.int32)
