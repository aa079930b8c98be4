"""The order in which the encoder takes prompts."""

import asyncio

from encoder_svc.turns import MAX_PASSES, Turns


def order(priorities, cancelled=()):
    """Of prompts that all arrive while another is being encoded."""

    async def story():
        turns, served = Turns(), []

        async def encode(index):
            async with turns.take(priorities[index]):
                served.append(index)
                await asyncio.sleep(0)

        async with turns.take(0):
            tasks = [asyncio.create_task(encode(index)) for index in range(len(priorities))]
            await asyncio.sleep(0)
        for index in cancelled:
            tasks[index].cancel()
        await asyncio.wait(tasks, timeout=30)
        return served

    return asyncio.run(story())


def test_an_urgent_prompt_goes_first_and_equals_keep_their_order():
    assert order([0, 0, 5, -1, 0]) == [3, 0, 1, 4, 2]


def test_no_priority_starves():
    assert order([9] + [0] * 50).index(0) == MAX_PASSES


def test_a_caller_who_leaves_while_waiting_or_just_as_it_is_called_holds_up_no_one():
    assert order([0, 0, 0, 0], cancelled=[0, 2]) == [1, 3]
