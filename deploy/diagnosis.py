"""Why a run is not learning, going by its metrics alone. A rule asks for a symptom as well as a suspect setting."""

from statistics import fmean, median

from deploy.evidence import EARLY, EVALUATIONS_IN_A_GAP, LEAST_STEPS, RECENT_ROWS, Evidence
from protocol.formats.metrics import Finding, decode_metrics
from protocol.formats.run_folder import ENDED, RunFolder, RunStatus, Tail

HIGH_RATE, LOW_RATE = 0.02, 1e-5
LARGE_KL = 1.0
SHORT_HORIZON = 10  # steps

CONSTANT_INPUTS = "The observation never varies"
SHOW_THE_STATE = (
    "Have the environment's reset and step return what the agent needs to choose by, and check env.wrappers"
)
STALE_INPUTS = "No step changes the observation"
HIDDEN_STATE = "The observation hides part of the state, and the policy remembers too little"
# Random play shows these, but a task may be learned in spite of them. They count only once a run lags.
SUSPECTED = (STALE_INPUTS, HIDDEN_STATE)
ENDING_EARLY = "The reward pays for ending early"
ONE_STEP = "Episodes have shrunk to one step"
CLEAR_THE_STATE = "Have the environment's reset clear all that its step changes, such as a count of steps"
NO_REWARD = "The reward is always 0"
GIVE_A_REWARD = (
    "Check the reward that the environment's step returns. If it is only rare, add a reward for coming closer, or "
    "give a --dataset that has it"
)


def constant_inputs(run: Evidence) -> Finding | None:
    """A bandit needs no observation, so its episodes of one step are spared."""
    if run.recent("varying_inputs") == 0 and (run.recent("episode_length") or 2) > 1 and run.lags(0.3):
        return Finding(
            CONSTANT_INPUTS, f"Every observation in the batches was the same, and {run.scores}", SHOW_THE_STATE
        )
    return None


def stale_inputs(run: Evidence) -> Finding | None:
    """A context may be fixed for its episode, so this waits for the end, and any sure gain clears it."""
    if run.status.state != "finished" or not run.recent("varying_inputs"):
        return None
    return run.confirmed(STALE_INPUTS, 0.0)


def no_reward(run: Evidence) -> Finding | None:
    rewards = {*run.series("reward_min"), *run.series("reward_max")}
    returns = {*run.series("mean_return"), *run.series("best_return")}
    if len(rewards) != 1 or len(returns) > 1 or run.status.progress < EARLY or run.status.env_steps < LEAST_STEPS:
        return None
    steps = f"{run.status.env_steps:,} steps"
    if rewards | returns == {0}:
        return Finding(NO_REWARD, f"No episode and no batch has had any other, in {steps}", GIVE_A_REWARD)
    if returns and returns == {run.first_return} and (run.recent("episode_length") or 0) > 1 and max(rewards) < 0:
        evidence = f"Every step has paid {max(rewards):.4g} and every episode {max(returns):.4g}, in {steps}"
        return Finding("No episode has done better than another", evidence, GIVE_A_REWARD)
    return None


def gives_up(run: Evidence) -> Finding | None:
    """Every step costs, and a failure stops that for free. Only a success rate tells this from a shortest path."""
    names = ("is_success", "episode_length", "reward_min", "gamma", "realised_return")
    successes, length, worst, gamma, realised = map(run.recent, names)
    if successes is None or length is None or worst is None or gamma is None or realised is None or not run.had_time:
        return None
    is_free = run.series("mean_return")[-1] <= 0.8 * length * worst < 0
    terminates = realised * (1 - gamma) > worst / 4  # without terminations, that is the mean reward
    if successes > 0.05 or not (is_free and terminates):
        return None
    evidence = (
        f"Episodes terminate after {length:.3g} steps, {successes:.0%} succeed, and no step pays below {worst:.3g}"
    )
    return Finding(
        ENDING_EARLY, evidence, "Have the environment charge more for a failure than the steps that it saves"
    )


def one_step_episodes(run: Evidence) -> Finding | None:
    """The first and the last evaluation have new copies of the environment, in which nothing has been left."""
    length = run.evaluation_length
    if length < 2 or run.recent("episode_length") != 1 or not run.lags(0.3):
        return None
    evidence = f"They lasted {length:.3g} steps in an evaluation, and {run.scores}"
    return Finding(ONE_STEP, evidence, f"{CLEAR_THE_STATE}. If it does, charge more for a failure")


def pays_for_failing(run: Evidence) -> Finding | None:
    successes = run.recent("is_success")
    most = max([run.untrained.get("is_success", 0.0), *run.series("is_success")])
    if successes is None or most < 0.2 or successes > most / 4 or not run.had_time or run.surely_learned < 0.3:
        return None
    evidence = f"Successes have fallen from {most:.0%} to {successes:.0%}, while {run.scores}"
    return Finding(
        "The reward pays for failing", evidence, "Check the sign of the environment's reward, and what a success earns"
    )


def rate_too_high(run: Evidence) -> Finding | None:
    rate, moved = max(run.series("learning_rate"), default=0.0), run.recent("weight_change") or 0.0
    failed = run.status.state == "failed" and "not finite" in run.status.reason
    if rate < HIGH_RATE or not (failed or (moved > 5 and run.lags(0.5))):
        return None
    effect = "the loss was not finite" if failed else f"the weights have moved by {moved:.3g} times their size"
    evidence = f"At a rate of {rate:.3g}, {effect}" + ("" if failed else f", and {run.scores}")
    remedy = "Start a new run with a learner.learning_rate of about 0.001"
    return Finding("The learning rate is far too high", evidence, remedy)


def rate_too_low(run: Evidence) -> Finding | None:
    """A late resume sees only the end of the schedule, where the rate is meant to be low."""
    if not run.rows or run.rows[0]["step"] > (1 - EARLY) * run.rows[-1]["step"]:
        return None
    rate, moved = max(run.series("learning_rate"), default=1.0), run.recent("weight_change")
    if rate > LOW_RATE or moved is None or moved > 0.05 or not run.had_time or run.surely_learned >= 0.1:
        return None
    evidence = f"At a rate of {rate:.3g}, the weights have moved by {moved:.2%} of their size, and {run.scores}"
    return Finding("The learning rate is far too low", evidence, "Raise learner.learning_rate to about 0.001")


def diverging_values(run: Evidence) -> Finding | None:
    """The margin leaves room for an entropy bonus, and for a rare reward that no measured batch held."""
    remedy = (
        "Start a new run with a lower algorithm.gamma or learner.learning_rate, and with algorithm.layer_norm and any "
        "target network on"
    )
    cause = "The values diverge"
    if run.status.state == "failed" and "not finite at update" in run.status.reason:
        return Finding(cause, "The run failed, as a loss or a weight was not finite", remedy)
    predicted, gamma, length = (run.recent(name) for name in ("predicted_return", "gamma", "episode_length"))
    if predicted is None or gamma is None or length is None or not run.lags(0.5):
        return None
    reward = max(map(abs, (*run.series("reward_min"), *run.series("reward_max"))), default=0.0)
    steps = 1 / (1 - gamma) if gamma < 1 else max(run.series("episode_length"))
    possible = max([reward * steps, *map(abs, run.series("best_return"))])
    if abs(predicted) <= 10 * possible or not possible:
        return None
    return Finding(cause, f"It predicts returns of {predicted:.3g}, and no return can pass {possible:.3g}", remedy)


def short_horizon(run: Evidence) -> Finding | None:
    gamma, length = run.recent("gamma"), run.recent("episode_length")
    if gamma is None or length is None or gamma > 1 - 1 / SHORT_HORIZON:
        return None
    horizon = 1 / (1 - gamma)
    if length < 5 * horizon or not run.lags(0.4):
        return None
    evidence = (
        f"A discount of {gamma:g} gives a horizon of {horizon:.1f} steps, episodes last {length:.0f}, and {run.scores}"
    )
    return Finding("The horizon is too short", evidence, "Raise algorithm.gamma to 0.99")


def hidden_state(run: Evidence) -> Finding | None:
    return run.confirmed(HIDDEN_STATE, 0.3)


def collapsed_entropy(run: Evidence) -> Finding | None:
    """A policy that started from trained weights may have been certain all along."""
    entropy, at_bounds = run.recent("entropy"), run.recent("actions_at_bounds")
    if entropy is None or not run.lags(0.15):
        return None
    if at_bounds is None and entropy < 0.02 and max(run.series("entropy")) > 0.1:
        remedy = "Raise algorithm.entropy_bonus, or lower learner.learning_rate"
    elif at_bounds is not None and entropy < 0 and at_bounds > 0.9:
        remedy = "Raise algorithm.target_entropy or algorithm.continuous_entropy_bonus, or lower learner.learning_rate"
    else:
        return None
    return Finding(
        "The policy stopped exploring before it learned", f"Its entropy is {entropy:.2g}, and {run.scores}", remedy
    )


def large_updates(run: Evidence) -> Finding | None:
    """Of the whole launch, as they shrink with the rate. Without `clip_fraction`, `kl` may mean something else."""
    kl = median(run.series("kl") or [0.0])
    if kl < LARGE_KL or not run.series("clip_fraction") or not run.lags(0.9):
        return None
    return Finding(
        "Each update changes the policy far too much",
        f"The median KL divergence is {kl:.2g}, where a sound run has under 0.1, and {run.scores}",
        "Lower learner.learning_rate, algorithm.clip or algorithm.epochs",
    )


def evaluation_gap(run: Evidence) -> Finding | None:
    """Several evaluations in a row have each had less than half of what training had gained by then."""
    first = run.first_return
    if first is None or len(run.evaluations) < EVALUATIONS_IN_A_GAP or run.learned < 0.5:
        return None
    if not all(
        trained - first > run.gain / 2 and scored < (first + trained) / 2 for scored, trained in run.evaluations
    ):
        return None
    scored, trained = map(fmean, zip(*run.evaluations, strict=True))
    return Finding(
        "Evaluation scores far less than training",
        f"The last {EVALUATIONS_IN_A_GAP} evaluations returned {scored:.4g} on average, and training {trained:.4g}",
        "Check evaluation.max_steps and evaluation.epsilon. A greedy policy can loop where an exploring one does not",
    )


def has_fallen(run: Evidence) -> Finding | None:
    """A dip may pass, so this waits for the end."""
    if run.status.state != "finished" or not run.had_time or run.first_return is None:
        return None
    returns = run.series("mean_return")
    peak = max(median(returns[max(0, end - RECENT_ROWS) : end]) for end in range(1, len(returns) + 1))
    gain = peak - run.first_return
    if run.share_of_the_way(gain - run.luck) < 0.3 or peak - returns[-1] < gain / 2 + run.luck:
        return None
    return Finding(
        "The score has fallen",
        f"The mean return rose from {run.first_return:.4g} to {peak:.4g}, and ended at {returns[-1]:.4g}",
        "Compare `repertory eval RUN --checkpoint best`, and give the next run a lower learner.learning_rate",
    )


def still_rising(run: Evidence) -> Finding | None:
    """Where every recent episode has the best return yet, the score has met its ceiling."""
    status = run.status
    is_spent = status.state == "finished" and status.progress >= 1 and status.env_steps >= LEAST_STEPS
    if not (is_spent and 0.1 <= run.learned < 1):
        return None
    rows = [row for row in run.rows if row.get("mean_return") is not None]
    earlier = [row["mean_return"] for row in rows if row["step"] <= 0.6 * rows[-1]["step"]]
    if not earlier or rows[-1]["mean_return"] - max(earlier) < max(0.15 * run.gain, run.luck):
        return None
    return Finding(
        "The score was still rising when the budget ended",
        f"The mean return rose from {earlier[-1]:.4g} to {rows[-1]['mean_return']:.4g} in the last 40% of the run",
        "Raise stop.steps or stop.minutes, or go on with `repertory resume RUN --minutes M`",
    )


# A fault of the environment explains every later symptom, so it hides the other findings.
OF_THE_ENVIRONMENT = (constant_inputs, stale_inputs, no_reward, gives_up, one_step_episodes, pays_for_failing)
OF_TRAINING = (
    rate_too_high,
    rate_too_low,
    diverging_values,
    short_horizon,
    hidden_state,
    large_updates,
    collapsed_entropy,
    evaluation_gap,
)


def findings(run: Evidence, status: RunStatus) -> list[Finding]:
    """The likeliest cause comes first."""
    run.status = status
    found = [finding for cause, finding in run.at_launch.items() if cause not in SUSPECTED]
    found += [finding for rule in OF_THE_ENVIRONMENT if (finding := rule(run))]
    for rules in (OF_TRAINING, (has_fallen, still_rising)):
        found = found or [finding for rule in rules if (finding := rule(run))]
    return list({finding.cause: finding for finding in found}.values())


class LiveFindings:
    """Keeps `status.findings` up to date, and logs each cause once."""

    def __init__(self, folder: RunFolder, status: RunStatus) -> None:
        self._folder = folder
        self._status = status
        self._metrics = Tail(folder.metrics, 0)
        self._evidence = Evidence()
        self._said = {finding.cause for finding in status.findings}

    def update(self) -> None:
        lines = self._metrics.lines()
        if not lines and self._status.state not in ENDED:
            return
        self._evidence.add(decode_metrics(lines))
        self._status.findings = findings(self._evidence, self._status)
        for finding in self._status.findings:
            if finding.cause not in self._said:
                self._said.add(finding.cause)
                self._folder.log(str(finding))
