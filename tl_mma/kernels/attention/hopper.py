"""Hopper's attention: persistent and warp-specialised, with the softmax hidden behind the multiplies.

Each step issues the scores of one tile of keys together with the output of the step before, and does the softmax while
the second runs. The steps carry straight on from one tile of queries to the next, and warpgroups issue them in turn.
"""

from typing import Any

import tilelang.language as T

from tl_mma import language as tl_mma
from tl_mma.kernels.attention.hopper_tiles import Tile, TileOrder
from tl_mma.kernels.attention.scores import Ramp, Scoring, Variant, adjust
from tl_mma.kernels.attention.softmax import Softmax
from tl_mma.kernels.attention.tensors import PASS_CONFIGS, Tensors
from tl_mma.runtime import jit
from tl_mma.schedules.attention_config import HopperAttentionConfig

_SLACK_LOG2 = 8  # weights then reach 256, far inside f16's range


class Block:
    """One thread block's pipelines, and the code of its two roles."""

    def __init__(self, config: HopperAttentionConfig, tensors: Tensors, scoring: Scoring, order: TileOrder) -> None:
        self.config, self.tensors, self.scoring, self.order = config, tensors, scoring, order
        BM, BN, D = config.tile_queries, config.tile_keys, config.head_size
        self.q_ring = tl_mma.Pipeline(config.query_stages, q=tl_mma.Slot((BM, D), tensors.Q, evict="first"))
        self.k_ring = tl_mma.Pipeline(config.stages, k=tl_mma.Slot((BN, D), tensors.K))
        self.v_ring = tl_mma.Pipeline(config.stages, v=tl_mma.Slot((BN, D), tensors.V))

    @tl_mma.method
    def load(self) -> None:
        tensors, tile = self.tensors, Tile()
        # Values load a step behind their keys, as they are used. The first step gets zeros from beyond the last key.
        behind = T.alloc_local((3,), T.int32)
        behind[0], behind[1], behind[2] = 0, 0, tensors.keys
        rounds = self.order.rounds()
        for round in T.serial(rounds):
            self.order.locate(round, tile)
            kv_head = T.alloc_var(T.int32, T.truncdiv(tile.head[0] * tensors.kv_heads, tensors.heads))
            with self.q_ring.produce() as stage:
                stage.load(tensors.Q[tile.batch[0], tile.head[0], tile.first_query[0], 0], stage.q)
            key = T.alloc_var(T.int32, tile.last_key[0])
            while key >= tile.first_key[0]:
                visited = self.order.visited(key, tile)
                with self.k_ring.produce() as stage:
                    stage.load(tensors.K[tile.batch[0], kv_head, visited, 0], stage.k)
                self.load_values(behind)
                behind[0], behind[1], behind[2] = tile.batch[0], kv_head, visited
                key -= self.config.tile_keys
        self.load_values(behind)

    @tl_mma.method
    def load_values(self, place: Any) -> None:
        with self.v_ring.produce() as stage:
            stage.load(self.tensors.V[place[0], place[1], place[2], 0], stage.v)

    @tl_mma.method
    def multiply(self) -> None:
        config, scoring, dtype = self.config, self.scoring, self.scoring.variant.dtype
        BM, BN, D = config.tile_queries, config.tile_keys, config.head_size
        scores = tl_mma.alloc_accumulator((BM, BN), T.float32)
        output = tl_mma.alloc_accumulator((BM, D), T.float32)
        weights = T.alloc_fragment((BM, BN), dtype)
        ramp = Ramp(BM, BN) if scoring.modify is not None and scoring.modify.is_ramp else None
        softmax, tile = Softmax(BM, slack_log2=_SLACK_LOG2, shift=None if ramp is None else ramp.shift), Tile()
        turns = tl_mma.Turns()
        finished = T.alloc_local((3,), T.int32)  # the batch, head and first query of the tile before
        T.clear(weights)
        softmax.restart()

        rounds = self.order.rounds()
        for round in T.serial(rounds):
            q = self.q_ring.acquire()
            step = T.alloc_var(T.int32, 0)
            while step == 0 or tile.last_key[0] - step * BN >= tile.first_key[0]:
                k = self.k_ring.acquire()
                with turns.take():
                    tl_mma.mma(q.q, k.k, scores, transpose_B=True, clear_accum=True, wait=False)
                    v = self.v_ring.acquire()
                    tl_mma.mma(weights, v.v, output, wait=False)
                if step == 0:  # here, the divisions hide behind the multiplies
                    self.close_softmax(softmax, tile, finished, round > 0)
                    self.order.locate(round, tile)
                    scoring.start_rows(tile.rows, self.order.mask, BM)
                    softmax.restart()
                key = tile.last_key[0] - step * BN
                visited = self.order.visited(key, tile)
                if ramp is not None:
                    ramp.prepare(scoring, self.order.mask, tile.rows, visited)

                fresh = scores.read(pending=1)
                k.release()
                if key == tile.first_key[0]:
                    q.release()
                adjust(fresh, scoring, self.order.mask, tile.rows, visited, ramp)
                softmax.raise_peaks(fresh, scoring.to_log2, keeps_nan=scoring.variant.may_fade)
                has_weight = softmax.has_weight(scoring.to_log2) if scoring.variant.may_fade else True
                if has_weight:
                    softmax.weigh(fresh, scoring.to_log2)

                # The assembler lifts a wait to the top of its basic block: these branches keep it below the softmax.
                if step > 0:
                    softmax.rescale(output.read())
                elif round > 0:
                    self.write_output(softmax, output.read(), finished)
                tl_mma.wait(output)
                v.release()
                if has_weight:
                    T.copy(fresh, weights)
                else:
                    T.clear(weights)
                step += 1

        with self.v_ring.consume() as stage:
            tl_mma.mma(weights, stage.v, output)
        self.close_softmax(softmax, tile, finished, True)
        self.write_output(softmax, output.read(), finished)

    @tl_mma.method
    def close_softmax(self, softmax: Softmax, tile: Tile, finished: Any, is_real: Any) -> None:
        tensors = self.tensors
        softmax.finish(self.scoring.variant.dtype)
        finished[0], finished[1], finished[2] = tile.batch[0], tile.head[0], tile.first_query[0]
        if tensors.Lse is not None and is_real:
            for row in T.Parallel(softmax.rows):
                if 0 <= finished[2] + row < tensors.queries:
                    tensors.Lse[finished[0], finished[1], finished[2] + row] = softmax.log_sum_exp(row)

    @tl_mma.method
    def write_output(self, softmax: Softmax, output: Any, finished: Any) -> None:
        softmax.normalise(output)
        row = T.alloc_var(T.int32, self.order.output_row(finished[2]))
        tl_mma.store(output, self.tensors.Out[finished[0], finished[1], row, 0], evict="first")
        T.clear(output)


@jit(pass_configs=PASS_CONFIGS)
def hopper_attention(variant: Variant, config: HopperAttentionConfig) -> Any:
    load_registers, multiply_registers = config.registers

    @T.prim_func
    def attention() -> None:
        tensors, scoring = Tensors(variant), Scoring(variant)
        order = TileOrder(config, tensors, scoring.mask(tensors.queries, tensors.keys))
        with T.Kernel(order.blocks, threads=128 * (config.warpgroups + 1)):
            block = Block(config, tensors, scoring, order)
            T.pdl_sync()
            with tl_mma.role("load", threads=1, registers=load_registers):
                block.load()
                T.pdl_trigger()
            with tl_mma.role("multiply", threads=128 * config.warpgroups, registers=multiply_registers):
                block.multiply()

    return attention
