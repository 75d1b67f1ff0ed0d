"""Runs the decoding loop and removes finished prompts from the batch as it proceeds."""

from collections.abc import Callable

import keras
from keras import ops

from tf_nlm.decoding.loop import DecodingLoop, DecodingState, Hypotheses
from tf_nlm.ops.tensors import Tensor

MIN_FINISHED_FRACTION = 0.25
"""Removing prompts copies the state of the others, so it waits until this fraction has finished."""


def run_loop_with_compaction(
    create_loop: Callable[[list[Tensor]], DecodingLoop],
    static_inputs: list[Tensor],
    loop_state: DecodingState,
) -> Hypotheses:
    """Returns the same result as `DecodingLoop.run_loop`, for greedy or beam search.

    `static_inputs` are the tensors that no step changes, with one row per prompt. `create_loop`
    creates a loop for any subset of those rows.
    """
    config = create_loop(static_inputs).config

    def is_prompt_finished(loop_state: DecodingState) -> Tensor:
        is_finished = ops.all(
            ops.reshape(loop_state.hypotheses.is_finished, (-1, config.num_beams)), axis=1
        )
        return ops.logical_or(is_finished, loop_state.position >= config.max_new_tokens)

    def run_stage(
        row_indices: Tensor,
        static_inputs: list[Tensor],
        loop_state: DecodingState,
        results: Hypotheses,
    ) -> Tensor:
        loop = create_loop(static_inputs)
        (loop_state,) = ops.while_loop(
            lambda current: (
                ops.mean(ops.cast(is_prompt_finished(current), "float32")) < MIN_FINISHED_FRACTION
            ),
            lambda current: (loop.decode_step(current, uniform_samples=None),),
            (loop_state,),
        )
        results = keras.tree.map_structure(
            lambda target, updates: ops.scatter_update(target, row_indices[:, None], updates),
            results,
            loop_state.hypotheses,
        )
        (active_prompts,) = ops.nonzero(ops.logical_not(is_prompt_finished(loop_state)))
        active_rows = ops.reshape(
            active_prompts[:, None] * config.num_beams + ops.arange(config.num_beams), [-1]
        )
        row_indices, *fields = _gather_rows([row_indices, *loop_state[1:]], active_rows)
        return (
            row_indices,
            _gather_rows(static_inputs, active_prompts),
            DecodingState(loop_state.position, *fields),
            results,
        )

    loop_variables = (
        ops.arange(ops.shape(loop_state.last_token_ids)[0]),
        static_inputs,
        loop_state,
        loop_state.hypotheses,
    )
    *_, results = ops.while_loop(
        lambda row_indices, *_: ops.size(row_indices) > 0, run_stage, loop_variables
    )
    return Hypotheses(*results)


def _gather_rows(tensors: list[Tensor], indices: Tensor) -> list[Tensor]:
    return list(keras.tree.map_structure(lambda x: ops.take(x, indices, axis=0), tensors))
