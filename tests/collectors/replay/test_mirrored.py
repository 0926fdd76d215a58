import copy

import numpy as np
import pytest
import torch

from collectors.replay import MirroredReplay, ReplayBuffer, mirrored
from tests.collectors.replay.streams import ListModel, counting


@pytest.fixture(params=["stand_in_gpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    if request.param == "stand_in_gpu":
        request.getfixturevalue(request.param)
    return "cuda"


def on_host(sample):
    return sample.apply(torch.Tensor.cpu)


@pytest.mark.parametrize(
    "stream", [{}, {"stack": 3, "restarts": 0.1}, {"stack": 2, "nested": True, "masks": True}], ids=str
)
def test_samples_are_the_steps_that_were_written_as_the_ring_turns_and_tails_are_reused(gpu, stream):
    model = ListModel(groups=(2, 1), **stream)
    replay = MirroredReplay(40, gpu=gpu, frame_stack=stream.get("stack", 1), n_step=2, seed=0)
    for turn, steps in enumerate([1, 1, 3, 7, 2, 30, 1, 5, 9, 4]):
        model.feed(replay, steps, group=turn % 2)
        if turn != 3:  # so that one sample follows two writes
            sample = replay.sample((2, 40))
            assert all(x.is_cuda for x in sample.select("observation").values(True, True))
            model.check(on_host(sample), 40, n_step=2)


def test_it_draws_what_a_host_buffer_draws_with_priorities_and_wide_unsigned_frames(gpu):
    steps = counting(300, 330, width=3)
    for key in (("observation",), ("next", "observation")):
        steps[key] = steps[key].astype(np.uint16)
    options, samples = {"sampler": "prioritized", "seed": 1}, []
    for replay in (ReplayBuffer(20, **options), MirroredReplay(20, gpu=gpu, **options)):
        replay.extend(steps)
        replay.update_priority(replay.sample(8)["index"], np.arange(8.0))
        samples.append(on_host(replay.sample(16)).to_dict())
    torch.testing.assert_close(*samples, rtol=0, atol=0)


def test_a_frame_is_sent_once_however_often_it_is_sampled(gpu, monkeypatch):
    replay, sent, staged = MirroredReplay(100, gpu=gpu), [], mirrored._staged
    monkeypatch.setattr(mirrored, "_staged", lambda rows: sent.append(len(rows)) or staged(rows))
    for start in (0, 10, 20):
        replay.extend(counting(start, start + 10))
        for _ in range(3):
            replay.sample(50)
    assert sum(sent) == 3 * (10 + 1)  # each write's steps, and the observation after its last


def test_it_follows_another_writer_and_a_restore(gpu, tmp_path):
    replay, saved, other = MirroredReplay(30, gpu=gpu, seed=0), ListModel(seed=1), ListModel(seed=2)
    saved.feed(ReplayBuffer(30), 9).save(tmp_path)
    other.feed(replay, 4).sample(1)
    writer = copy.copy(replay)  # as a worker's, it shares the storage and holds nothing on the GPU
    assert not writer._mirrors
    other.feed(writer, 5)
    other.check(on_host(replay.sample(80)), 30)
    replay.restore(tmp_path)
    saved.check(on_host(replay.sample(80)), 30)


def test_frames_that_do_not_fit_stay_on_the_host_with_one_warning(gpu, monkeypatch):
    monkeypatch.setattr(mirrored, "free_gpu_bytes", lambda _: 100)
    model = ListModel()
    replay = model.feed(MirroredReplay(30, gpu=gpu), 5)
    with pytest.warns(UserWarning, match="sent with each sample.*cuda:0 has only") as warned:
        samples = [replay.sample(20) for _ in range(2)]
    assert len(warned) == 1
    model.check(samples[1], 30)
