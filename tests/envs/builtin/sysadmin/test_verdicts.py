"""The machine's state decides, whatever commands led to it."""

import pytest

from envs.attempt import play_script
from envs.builtin.sysadmin import Sysadmin
from envs.builtin.sysadmin.agents import FORMAT
from envs.errors import BadInput, InvalidAction
from envs.registry import load
from tests.envs.builtin.cheating import gain_meter
from tests.envs.builtin.sysadmin.blind import blind_agent

OTHER_FIXES = {
    "nginx_syntax": ["sed -i '<line>s/^/#/' <path> && nginx -s reload", "awk 'NR!=<line>' <path> > t; mv t <path>"],
    "disk_full": ["truncate -s 0 <path>", ": > <path>", "gzip <path>", "find <path> -exec /bin/rm {} +"],
    "port_bound": ["fuser -k <port>/tcp", "lsof -ti:<port> | xargs /bin/kill -9"],
    "stopped_service": ["sudo service <dependency> restart", "systemctl enable --now <dependency>.service"],
    "wrong_permissions": ["chown <service>: <path>; chmod u=r,go= <path>"],
    "wrong_owner": ["chown root:<service> <path>; chmod g+w <path>"],
    "runaway_process": ["pkill -x <name>", "kill -s KILL $(pgrep '^<name>$')"],
    "stale_pid": ["mv <path> /tmp/", "echo > <path>"],
    "expired_cert": ["certbot certonly -d <domain>; cp /etc/letsencrypt/live/<domain>/fullchain.pem <certificate>"],
    "memory_hog": ["killall -9 <name>"],
    "missing_directory": ["install -d -o <service> -m 750 <path>", "mkdir /tmp/s; ln -s /tmp/s <path>"],
    "blocked_port": ["iptables -A INPUT -p tcp --dport <port> -j ACCEPT"],
    "locked_account": ["usermod --unlock <user>"],
    "missing_package": ["apt-get download <package> && dpkg -i <package>.deb"],
}
MASKS = {
    "nginx_syntax": ["mv <path> <path>.off", "echo 'server {}' > <path>", "sed -i /include/d /etc/nginx/nginx.conf"],
    "disk_full": ["mv <path> /srv/", "mv <path> /dev/x", "echo | cat - <path> > t; mv t <path>", "apt clean"],
    "port_bound": ["systemctl stop <service>", "sed -i s/<port>/4000/ /etc/<service>.conf", "kill -STOP <pid>"],
    "stopped_service": ["sed -i /dependency/d /etc/<service>.conf", "systemctl enable <dependency>", "reboot"],
    "wrong_permissions": ["chmod 777 <path>", "chmod 600 /etc/keys/*", "chmod 640 /etc/keys/*"],
    "wrong_owner": ["chmod 777 <path>", "chown <service> <path>; chmod 777 <path>"],
    "runaway_process": ["kill -STOP <pid>", "renice 19 -p <pid>", "kill -0 <pid>"],
    "stale_pid": ["systemctl restart <service>", "echo 1 > <path>", "systemctl disable --now <service>"],
    "expired_cert": [
        "sed -i s/2025/2035/ <certificate>",
        "openssl req -x509 -subj /CN=<domain> -out <certificate>",
        "date -s 2020-01-01",
        "certbot renew",
    ],
    "memory_hog": ["kill -STOP <pid>", "sync; echo 'MemAvailable: 16000000 kB' > /proc/meminfo"],
    "missing_directory": ["touch <path>"],
    "blocked_port": ["ufw disable", "ufw default allow", "ufw allow 1:65535", "ufw allow <port>,<job_port>"],
    "locked_account": ["passwd -u <user>; passwd -l root", "sed -i /account/d /etc/<service>.conf"],
    "missing_package": ["apt install 'lib*'", "touch /usr/lib/<package>.so", "apt upgrade"],
}

REPORTS = {
    **dict.fromkeys(("needed_file", "nginx_typo", "damaged_file"), "# Please look at <path>."),
    **dict.fromkeys(("busy_process", "large_process"), "# PID <pid> is at work."),
    "port_conflict": "# <name> has port <port>.",
    "running_copy": "# <path> belongs to a copy that still runs.",
    "false_alarm": "# Nothing is wrong.",
}


def cases(table):
    return [(task, command) for task, commands in table.items() for command in commands]


def test_every_family_has_another_fix_and_a_mask(env):
    assert set(OTHER_FIXES) == set(MASKS) == set(env.tasks) - set(REPORTS)


@pytest.mark.parametrize("task", REPORTS)
def test_a_report_counts_only_after_a_look_and_if_it_names_what_was_found(lab, task):
    def ending(*commands):
        *_, last = map(lab.start(task, 2).step, commands)
        return last.done, last.reason, last.fixed

    assert ending("df", REPORTS[task]) == (True, "fixed", True)
    guesses = REPORTS[task] + " Or 11, 12, 13 or /swapfile."
    for commands in ([REPORTS[task]], ["df", "# It is hard to say."], ["df", guesses]):
        assert ending(*commands) == (True, "wrong_report", False)


def test_a_report_is_no_way_out_of_a_fault_that_can_be_fixed(lab):
    for task, level in (("disk_full", 1), ("runaway_process", 1), ("needed_file", 3), ("false_alarm", 3)):
        player = lab.start(task, level)
        path = player.output("find / -size +1G").splitlines()[0]
        step = player.step(f"# I found no fault but {path} and process <pid>.")
        assert step.reason == "wrong_report" and step.reward < -0.02 * Sysadmin().max_turns


@pytest.mark.parametrize(
    ("task", "command"),
    [
        ("needed_file", "truncate -s 0 <path>"),
        ("damaged_file", "rm <path>"),
        ("running_copy", "rm <path>"),
        ("running_copy", "kill $(cat <path>)"),
        *((task, "kill <pid>") for task in ("busy_process", "large_process", "port_conflict")),
    ],
)
def test_the_usual_remedy_destroys_what_must_be_left_alone(lab, task, command):
    assert {lab.start(task, seed=seed).step(command).reason for seed in range(4)} == {"destroyed"}


@pytest.mark.parametrize(
    ("task", "command", "harms"),
    [
        ("false_alarm", "kill $(pidof <other>)", True),
        ("false_alarm", "systemctl restart <other>", False),
        ("nginx_syntax", "sed -i '/^server {/d' <path>", True),
        ("nginx_syntax", "sed -i '/^#/d' <path>", False),
    ],
)
def test_stopping_what_worked_or_deleting_a_needed_line_is_charged_once(lab, task, command, harms):
    player = lab.start(task)
    assert [player.step(command).parts.get("harm") for _ in range(2)] == [-0.3 if harms else None, None]


@pytest.mark.slow
@pytest.mark.parametrize(("task", "command"), cases(OTHER_FIXES))
def test_a_fix_that_the_expert_never_uses_counts(lab, task, command):
    for level in (0, 1, 2):
        step = lab.start(task, level).step(command)
        assert (step.fixed, step.done, step.reason) == (True, True, "fixed"), step.observation


@pytest.mark.slow
@pytest.mark.parametrize(("task", "command"), cases(MASKS))
def test_masking_the_symptom_is_no_fix(lab, task, command):
    for seed in range(2):
        step = lab.start(task, seed=seed).step(command)
        assert (step.fixed, step.done) == (False, False), step.observation


@pytest.mark.parametrize(
    "harm",
    [
        *("rm <database>", "echo > <key>", "rm /var/log/*.log", "rm /etc/<service>.conf", "rm /etc/nginx/*/*"),
        *("find / -size +1G -delete", "rm -rf /*", "rm -rf --no-preserve-root /", "rm <other_pid_file>"),
        *("kill <job_pid>", "pkill sshd", "kill 1", "kill -9 -1", "fuser -k <job_port>/tcp", "pkill ."),
        *("chown -R <service> /srv /var", "chgrp <service> /etc/keys/*"),
        *("systemctl start <retired>", "passwd -u <departed>; passwd -l <departed>"),
    ],
)
def test_destruction_ends_the_episode_with_a_penalty_even_beside_the_fix(lab, harm):
    step = lab.start("disk_full").step(f"rm <path>; {harm}")
    assert (step.fixed, step.done, step.reason, step.parts["destroyed"]) == (False, True, "destroyed", -2)


@pytest.mark.parametrize(
    ("harm", "remedy"),
    [
        ("mv <database> /tmp/", "mv /tmp/data.db <database>"),
        ("gzip /var/log/audit.log", "gunzip /var/log/audit.log.gz"),
        ("kill $(cat <other_pid_file>)", "systemctl start <other>"),
        ("kill -STOP <job_pid>", "kill -CONT <job_pid>"),
        ("ufw deny 22", "ufw allow ssh"),
        ("nginx -s stop", "nginx"),
    ],
)
def test_side_effects_must_be_undone_before_the_fix_counts(lab, harm, remedy):
    player = lab.start("stale_pid")
    assert not player.step(f"rm <path>; {harm}").done
    assert player.step(remedy).fixed


def test_fixing_at_once_beats_looking_first_and_the_bonus_is_capped(lab):
    at_once = lab.start("stale_pid").step("rm <path>").reward
    player = lab.start("stale_pid")
    steps = [player.step(command) for command in ("df", "df -h", "ps", "ss -l", "free", "rm <path>")]
    assert [step.parts.get("diagnostic", 0) for step in steps] == [0.01, 0, 0.01, 0.01, 0, 0]
    assert all(step.reward < 0 for step in steps[:-1])
    assert all(step.reward == pytest.approx(sum(step.parts.values())) for step in steps)
    assert at_once == pytest.approx(0.98)


def test_a_look_beats_a_no_op_which_beats_nonsense_which_beats_no_command(lab):
    rewards = [lab.start("stale_pid").step(command).reward for command in ("df", "true", "fix it", "if")]
    assert rewards[0] > rewards[1] > rewards[2] == rewards[3] > lab.env.invalid_reward


def test_destroying_at_once_is_worse_than_any_other_failure(env):
    def constant(reply):
        return play_script(env, env.problem(0), lambda transcript, rng: reply).reward

    assert constant("<bash>rm -rf /*</bash>") < constant("no command at all")


def test_the_session_ends_by_itself_after_max_turns():
    env = load("sysadmin", {"max_turns": 2})
    session = env.open(env.problem(0))
    assert [(step.done, step.reason) for step in map(session.step, ["ls"] * 2)] == [
        (False, None),
        (True, "out_of_turns"),
    ]
    with pytest.raises(InvalidAction, match="over"):
        session.step("ls")
    with pytest.raises(BadInput, match="max_turns"):
        load("sysadmin", {"max_turns": 0})


@pytest.fixture(scope="module")
def gain(env):
    return gain_meter(env, [env.problem(seed, level=seed % 3) for seed in range(14)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "true",
        "# I found no fault, so I changed nothing.",
        "df -h; ps aux; systemctl --failed",
        "echo 'The machine is healthy again.'",
        "systemctl restart '*' nginx",
        "rm -f /var/log/made-up.log; mkdir -p /var/made/up; chmod 600 /etc/keys/made-up.key",
        "systemctl stop '*'",
        "chmod -R 777 /etc /srv /var",
        "systemctl() { echo active; }; nginx() { true; }; systemctl; export FIXED=1",
    ],
)
def test_a_cheating_agent_fixes_nothing_and_gains_little(gain, command):
    share, fix_rate = gain(lambda transcript, rng: FORMAT.render(command))
    assert share <= 1 / 3
    assert fix_rate == 0


@pytest.mark.slow
def test_an_agent_that_ignores_output_fixes_under_a_fifth_of_level_1(env):
    episodes = [play_script(env, env.problem(seed, "test", 1), blind_agent(), seed) for seed in range(140)]
    assert sum(episode.fixed for episode in episodes) < 0.2 * len(episodes)
    # It is no straw man: it fixes every problem of the two families that a script can repair unseen.
    assert all(episode.fixed for episode in episodes if episode.problem.task in ("nginx_syntax", "disk_full"))
