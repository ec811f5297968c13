"""Losing the machine in the middle of training that runs in the test's own process."""


class Lost(BaseException):
    """Ends a run where it is. No `except Exception` on the way catches it."""


def lose_at(monkeypatch, objective, lost_step):
    """Raise `Lost` when a step's batch is first asked for. Return the growing list of steps."""
    asked, real = [], objective.batch

    def batch(self, step, *others):
        asked.append(step)
        if step == lost_step and asked.count(step) == 1:
            raise Lost
        return real(self, step, *others)

    monkeypatch.setattr(objective, "batch", batch)
    return asked
