from stagepipe.protocol.from_worker import Finished, Progress, Reports
from stagepipe.protocol.jobs import FileInfo
from stagepipe.worker.outbox import Outbox

FILE = FileInfo(width=2, height=2, num_frames=1, fps=1, nbytes=1)


def progress(attempt, step):
    return Progress(attempt=attempt, step=step, steps=2, fraction=step / 2, steps_run=0)


def after_a_task(seconds):
    outbox = Outbox((sent := []).append)
    outbox.send(Finished(attempt=1, output=FILE, seconds=seconds))
    sent.clear()
    return outbox, sent, outbox.flush_if_due()


def test_after_a_slow_task_progress_goes_at_once():
    outbox, sent, check_again_s = after_a_task(1.0)
    outbox.send(progress(2, 0))
    assert sent == [progress(2, 0)] and check_again_s is None


def test_after_a_quick_task_progress_goes_with_the_result():
    outbox, sent, _ = after_a_task(0.001)
    reports = [progress(2, 0), progress(2, 1), progress(2, 2), Finished(attempt=2, output=FILE)]
    for report in reports:
        outbox.send(report)
    assert sent == [Reports(reports[1:])]


def test_a_task_that_turns_out_slow_is_not_kept_quiet(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 100.0)
    outbox, sent, check_again_s = after_a_task(0.001)
    outbox.send(progress(2, 0))
    monkeypatch.setattr("time.monotonic", lambda: 100.0 + 1.01 * check_again_s)
    assert sent == [] and outbox.flush_if_due() is None
    outbox.send(progress(2, 1))
    assert sent == [progress(2, 0), progress(2, 1)]


def test_after_a_short_step_the_listener_sends_the_progress():
    def step(number, seconds):
        return Progress(
            attempt=2, step=number, steps=9, fraction=0.1, steps_run=0, seconds=seconds, is_inference_step=True
        )

    outbox, sent, _ = after_a_task(1.0)
    outbox.send(step(1, 0.05))
    assert outbox.flush_if_due() is not None
    outbox.send(step(2, 5.0))
    assert sent == [step(1, 0.05)]
    assert outbox.flush_if_due() is None and sent == [step(1, 0.05), step(2, 5.0)]
