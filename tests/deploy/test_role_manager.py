"""The rules for restarting roles and for giving up, on a fake backend with a fake clock."""

import errno

import pytest
from harness import metrics, small_experiment

from deploy.backend import Ended
from deploy.ray.worker import failure
from deploy.role_kinds import EVALUATOR, FIRST_LEARNER, INFERENCE_SERVER, REPLAY, RoleId
from deploy.role_manager import RoleManager
from deploy.roles import RoleFactory
from protocol.errors import InputError, PeerLostError, RunError
from protocol.formats.run_folder import RunFolder, RunStatus
from protocol.process.role import RoleContext
from protocol.transport.access import Access

ACTOR, SECOND_ACTOR, SECOND_LEARNER = RoleId("actor", 0), RoleId("actor", 1), RoleId("learner", 1)
EACH_KIND = [REPLAY, FIRST_LEARNER, EVALUATOR, INFERENCE_SERVER, ACTOR]
TRACEBACK = "Traceback (most recent call last):\n  ...\nValueError: broken"


class FakeBackend:
    """Runs nothing. It records what it is asked to do, and reports the endings that a test gives it."""

    def __init__(self):
        self.calls = []
        self.arguments = {}  # with which each role was last to be built
        self.endings = []
        self.seeds = []
        self.hosts = []
        self.moving = []

    def start(self, spec, make, seed):
        self.calls.append(f"start {spec.role.name}")
        self.arguments[spec.role] = make.args
        self.seeds.append(int(seed.generate_state(1)[0]))

    def stop(self, role):
        self.calls.append(f"stop {role.name}")

    def kill(self, role):
        self.calls.append(f"kill {role.name}")

    def poll(self, seconds):
        endings, self.endings = self.endings, []
        return endings

    def actor_hosts(self):
        return self.hosts

    def rebalance(self):
        moving, self.moving = self.moving, []
        return moving


class FakeRun:
    """A role manager with two learners, two actors and one role of each other kind, in the run's second launch."""

    def __init__(self, path, experiment):
        self.now = 0.0
        self.backend = FakeBackend()
        self.folder = RunFolder(path)
        self.status = RunStatus(format=1)
        factory = RoleFactory(
            experiment, experiment.tables(), Access(1, "", "", "", ""), gpus=0, serial=False, profiled=False
        )
        context = RoleContext(self.folder, connect=None, origin=0.0, incarnation=(1, 0))
        self.manager = RoleManager(self.backend, factory, context, self.status, clock=lambda: self.now)
        for role in (*EACH_KIND, SECOND_LEARNER, SECOND_ACTOR):
            self.manager.start(role)
        self.calls()

    def poll(self, *endings, after=0.0):
        self.now += after
        self.backend.endings = list(endings)
        return self.manager.poll(0.1)

    def repeat(self, times, ending):
        for _ in range(times):
            self.poll(ending)

    def calls(self):
        """Return the backend's calls since this was last asked."""
        calls, self.backend.calls = self.backend.calls, []
        return calls


@pytest.fixture(scope="module")
def experiment():
    return small_experiment({"learner.count": 2})


@pytest.fixture
def run(tmp_path, experiment):
    return FakeRun(tmp_path, experiment)


def raised(role, seconds=0.0):
    return Ended(role, TRACEBACK, seconds, "raised", "gpu-box")


def died(role, seconds=0.0):
    return Ended(role, "its process died\nRay's details", seconds, "died")


def test_roles_have_the_names_that_logs_and_status_use():
    names = [role.name for role in (*EACH_KIND, SECOND_LEARNER, SECOND_ACTOR)]
    assert names == ["replay", "learner", "evaluator", "act", "actor-0", "learner-1", "actor-1"]


def test_a_restart_is_logged_counted_and_gets_a_new_incarnation(run):
    assert run.poll(raised(SECOND_ACTOR)) == run.poll(died(SECOND_ACTOR)) == set()
    assert run.calls() == ["start actor-1"] * 2
    _, context = run.backend.arguments[SECOND_ACTOR]
    assert (context.slot, context.incarnation) == (1, (1, 2))
    assert run.status.restarts == {"actor-1": 2}
    assert [row["role"] for row in metrics(run.folder.path, "restart")] == ["actor-1"] * 2
    lines = [line.partition(" ")[2] for line in run.folder.learner_log.read_text().splitlines()]
    assert lines == ["Restarting actor-1: ValueError: broken", "Restarting actor-1: its process died"]


@pytest.mark.parametrize("role", EACH_KIND, ids=lambda role: role.name)
def test_the_third_error_in_a_row_fails_the_run_with_its_host_and_traceback(run, role):
    run.repeat(2, raised(role))
    with pytest.raises(RunError) as error:
        run.poll(raised(role))
    assert str(error.value) == f"{role.name} on gpu-box cannot go on:\n{TRACEBACK}"


@pytest.mark.parametrize("role", EACH_KIND, ids=lambda role: role.name)
def test_the_eighth_death_in_a_row_fails_the_run_and_errors_are_counted_apart(run, role):
    run.repeat(2, raised(role))
    run.repeat(7, died(role, seconds=9.9))
    with pytest.raises(RunError, match=f"{role.name} cannot go on:\nits process died"):
        run.poll(died(role))


@pytest.mark.parametrize(("role", "healthy"), [(REPLAY, 10), (EVALUATOR, 10), (FIRST_LEARNER, 120)])
def test_an_error_after_a_healthy_spell_resets_the_count(run, role, healthy):
    run.repeat(2, raised(role))
    run.poll(raised(role, healthy))
    run.repeat(2, raised(role, healthy - 0.1))
    with pytest.raises(RunError):
        run.poll(raised(role, healthy - 0.1))


def test_a_learner_that_dies_every_ten_seconds_is_always_restarted(run):
    run.repeat(20, died(FIRST_LEARNER, seconds=10))
    assert run.status.restarts == {"learner": 20}


@pytest.mark.parametrize(("ending", "limit"), [(raised, 12), (died, 32)])
def test_an_actor_that_was_once_healthy_gets_four_times_the_tries(run, ending, limit):
    run.poll(raised(ACTOR, seconds=10))
    run.repeat(limit - 1, ending(ACTOR))
    with pytest.raises(RunError):
        run.poll(ending(ACTOR))


def test_each_actor_has_its_own_count_of_errors(run):
    run.repeat(2, raised(ACTOR))
    run.repeat(2, raised(SECOND_ACTOR))
    assert run.status.restarts == {"actor-0": 2, "actor-1": 2}


def test_learners_restart_together_and_share_one_count(run):
    run.poll(raised(SECOND_LEARNER))
    assert run.calls() == ["kill learner", "start learner", "start learner-1"]
    run.poll(raised(FIRST_LEARNER))
    assert run.status.restarts == {"learner": 2}
    with pytest.raises(RunError, match="learner-1 on"):
        run.poll(raised(SECOND_LEARNER))


def test_when_one_learner_raises_and_its_peer_is_lost_the_error_is_the_one_restart(run):
    run.poll(died(FIRST_LEARNER), raised(SECOND_LEARNER))
    assert run.status.restarts == {"learner": 1}
    assert "Restarting learner-1: ValueError: broken" in run.folder.learner_log.read_text()


@pytest.mark.parametrize(
    ("role", "cause", "error", "message"),
    [
        (ACTOR, InputError("no such file"), InputError, "actor-0: no such file"),
        (FIRST_LEARNER, OSError(errno.ENOSPC, "No space left"), RunError, "No space left.*make room"),
    ],
)
def test_bad_input_or_a_full_disk_fails_the_run_at_once(run, role, cause, error, message):
    with pytest.raises(error, match=message):
        run.poll(failure(role, cause, 500.0, "gpu-box"))
    assert run.calls() == []


def test_a_full_disk_under_an_actor_is_an_ordinary_error_and_a_lost_peer_is_a_death():
    assert failure(ACTOR, OSError(errno.ENOSPC, "No space left"), 0.0, "").how == "raised"
    assert failure(FIRST_LEARNER, PeerLostError("gone"), 0.0, "").how == "died"


def test_a_role_that_finishes_is_reported_and_not_restarted(run):
    assert run.poll(Ended(FIRST_LEARNER)) == {FIRST_LEARNER}
    assert FIRST_LEARNER not in run.manager.running and run.calls() == []


def test_of_failures_while_closing_only_a_learners_error_fails_the_run(run):
    for role in (*EACH_KIND, SECOND_LEARNER):
        run.manager.stop(role)
    assert run.poll(raised(ACTOR), raised(EVALUATOR), raised(REPLAY), died(SECOND_LEARNER)) == set()
    assert run.status.restarts == {}
    with pytest.raises(RunError, match="learner on gpu-box cannot go on"):
        run.poll(raised(FIRST_LEARNER, seconds=500))


@pytest.mark.parametrize(("role", "seconds"), [(REPLAY, 5), (FIRST_LEARNER, 60), (INFERENCE_SERVER, 3)])
def test_a_role_that_does_not_close_in_time_is_killed(run, role, seconds):
    run.manager.stop(role)
    run.poll(after=seconds)
    assert run.calls() == [f"stop {role.name}"]
    run.poll(after=0.1)
    assert run.calls() == [f"kill {role.name}"] and not run.manager.closing


@pytest.mark.parametrize("role", [ACTOR, EVALUATOR], ids=lambda role: role.name)
def test_environments_get_as_long_to_close_as_the_backend_allows_and_the_log_says_if_that_was_too_short(run, role):
    run.manager.stop(role)
    run.poll(after=1000)
    assert run.calls() == [f"stop {role.name}"]
    run.poll(died(role))
    assert f"{role.name} was cut short as it closed" in run.folder.learner_log.read_text()


def test_an_actor_is_not_waited_for_while_the_server_is_frozen(run):
    run.status.silent = {REPLAY.name: 20.0}
    run.manager.stop(ACTOR)
    run.poll(after=6)
    assert run.calls() == ["stop actor-0", "kill actor-0"]


def test_every_start_of_every_role_has_its_own_seed_for_the_global_generators(run):
    run.poll(died(ACTOR))
    assert len(set(run.backend.seeds)) == len(run.backend.seeds) == 8


def test_without_a_server_an_actor_that_is_scaled_away_gets_two_minutes_unless_the_run_ends(run):
    run.poll(Ended(REPLAY))
    run.manager.scale(0)
    run.manager.stop(ACTOR)
    assert run.calls() == ["stop actor-0", "stop actor-1"]
    run.poll(after=119)
    assert run.calls() == ["kill actor-0"]
    run.poll(after=2)
    assert run.calls() == ["kill actor-1"]


def test_a_slot_starts_again_only_once_its_last_actor_has_left(run):
    run.manager.scale(1)
    run.manager.scale(3)
    assert run.calls() == ["stop actor-1", "start actor-2"]
    assert run.poll(Ended(SECOND_ACTOR)) == set(), "an actor's end does not end the run"
    run.manager.scale(3)
    assert run.calls() == ["kill actor-1", "start actor-1"]


def test_the_final_evaluation_stays_final_after_a_restart(run):
    run.manager.start(EVALUATOR, final=True)
    run.poll(died(EVALUATOR))
    _, context, final = run.backend.arguments[EVALUATOR]
    assert final and context.incarnation == (1, 2)


def test_an_actor_that_moves_to_another_host_first_closes_and_is_no_restart(run):
    run.backend.moving = [SECOND_ACTOR]
    run.manager.scale(2)
    assert run.calls() == ["stop actor-1"]
    run.poll(Ended(SECOND_ACTOR))
    run.manager.scale(2)
    assert run.calls() == ["kill actor-1", "start actor-1"] and run.status.restarts == {}


def test_each_host_gets_one_relay_which_is_restarted_only_while_its_host_lives(run):
    run.backend.hosts = ["a", "b"]
    run.manager.scale(2)
    run.manager.scale(2)
    run.poll(died(RoleId("relay", 1)))
    assert run.calls() == ["start relay-0", "start relay-1", "start relay-1"]
    run.backend.hosts = ["a", "c"]
    run.poll(died(RoleId("relay", 1)))
    run.manager.scale(2)
    assert run.calls() == ["kill relay-1", "start relay-2"] and run.status.restarts == {"relay-1": 1}
    assert run.backend.arguments[RoleId("relay", 2)][1] == "c"


@pytest.mark.parametrize("failed", [raised, died])
def test_the_third_failure_of_the_final_evaluation_fails_the_run_however_long_each_try_took(run, failed):
    run.repeat(2, failed(EVALUATOR))  # those during training are not held against it
    run.manager.start(EVALUATOR, final=True)
    run.repeat(2, failed(EVALUATOR, seconds=1000))
    with pytest.raises(RunError, match=r"evaluator.* cannot go on"):
        run.poll(failed(EVALUATOR, seconds=1000))


@pytest.mark.parametrize("role", [ACTOR, EVALUATOR], ids=lambda role: role.name)
def test_environments_that_have_worked_may_be_out_of_reach_for_patience_seconds(run, role):
    refused = Ended(role, TRACEBACK, played=False)
    run.poll(raised(role, seconds=1))
    for _ in range(20):
        run.poll(refused, after=5)
    run.poll(refused, after=21)
    with pytest.raises(RunError, match="ValueError: broken"):
        run.poll(refused)


def test_environments_that_never_worked_get_three_tries(run):
    with pytest.raises(RunError, match="ValueError: broken"):
        run.repeat(3, Ended(ACTOR, TRACEBACK, played=False))
