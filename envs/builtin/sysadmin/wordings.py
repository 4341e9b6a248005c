"""Complaints made from templates. `[a|b]` is a choice and `{slot}` a name from the machine.

Each list is shared out by position (see `names.share`), so validation and test hold whole sentences that training
never sees. Reordering or inserting lines changes the test problems.
"""

from __future__ import annotations

import random
import re
from collections.abc import Mapping, Sequence

from envs.builtin.sysadmin.names import share
from envs.core import Split


def _lines(text: str) -> tuple[str, ...]:
    return tuple(line.strip() for line in text.strip().splitlines())


CAUSES: Mapping[str, tuple[str, ...]] = {
    "nginx_syntax": _lines("""
        nginx [rejects|refuses|chokes on] line {line} of {path}.
        There is a [stray|bad|bogus] directive in {path}, line {line}.
        A [bad|stray] edit left a syntax error on line {line} of {path}.
        {path} has a [syntax error|bad directive|stray directive] [on|at] line {line}.
        [Someone|A deploy|A merge] added a bad line {line} to {path}.
        The syntax error is [on|at] line {line} of {path}.
        Line {line} [of|in] {path} [breaks nginx|is invalid|should not be there].
        nginx [reports|found|shows] a syntax error [at|in] {path}:{line}.
        In {path}, line {line} is [invalid|a stray directive].
        The nginx config {path} is [broken|invalid|wrong] [at|on] line {line}.
        [Remove|Delete|Drop] the [stray|bad|invalid] line {line} [from|in] {path}.
        nginx [fails|stops] on {path}, where line {line} is [bad|invalid].
    """),
    "disk_full": _lines("""
        {path} [has filled|filled up|is filling] the disk.
        The disk is full [because of|thanks to|due to] {path}.
        One [huge|giant] junk file, {path}, took all the disk space.
        [Nobody needs|We do not need] {path}, and it [fills|hogs] the disk.
        A [huge|giant|useless] file {path} is [using|eating|taking] all the space.
        All the disk space [went to|is taken by] {path}.
        [Free|Reclaim|Get back] the disk space [used|taken|wasted] by {path}.
        {path} [is huge|is enormous|grew too big] and there is no space left.
        No space is left since {path} [grew huge|got so big].
        The junk in {path} [left|leaves] no [room|space] on the disk.
        We ran out of [disk|space|disk space]: {path} is [huge|too big|junk].
        {path} [grew|kept growing] until the disk was full.
    """),
    "port_bound": _lines("""
        [Process|PID|Stray process] {pid} is [holding|using|blocking] port {port}.
        Port {port} is [taken|held|in use] by [process|pid] {pid}.
        A stray {name} with pid {pid} [took|holds] the port.
        A [leftover|stray|forgotten] {name} (pid {pid}) [holds|has bound|sits on] port {port}.
        The port is already [in use|bound|taken] by {name}, pid {pid}.
        An old process, pid {pid}, is still [bound to|listening on] port {port}.
        [Process|PID] {pid} [grabbed|took|stole] the port that {service} needs.
        {service} cannot bind its port [because|while|as] [process|pid] {pid} [has|holds] it.
        Port {port} is not free: [process|pid] {pid} [has|holds] it.
        Someone left [process|pid] {pid} [listening|running] on port {port}.
        [Free|Release] port {port} from the [stray|old|leftover] process {pid}.
        The port of {service} is [occupied|held] by [process|pid] {pid}.
    """),
    "stopped_service": _lines("""
        The {dependency} service [is|was|has been] stopped.
        [Someone|Somebody|A colleague] stopped {dependency} [by mistake|by accident|yesterday].
        It looks like {dependency} [was|got] stopped.
        {dependency} was stopped [for maintenance|last night|for a test] and never started again.
        [I|We] stopped {dependency} and forgot to start it [again|afterwards].
        The service {dependency} was left stopped [after an upgrade|this morning].
        {dependency} is [stopped|inactive] and [should be running|must be started|needs starting].
        Nobody started {dependency} after it was stopped.
        A [script|deploy] stopped the {dependency} service.
        [Please start|Start] {dependency}, it [is|was] stopped.
        The unit {dependency} is [inactive|stopped|still stopped].
        By [mistake|accident], {dependency} [was|got] stopped.
    """),
    "wrong_permissions": _lines("""
        {path} has the wrong [mode|permissions], it [should|must] be {mode}.
        The [mode|permissions] of {path} [should|must] be {mode}.
        The key {path} lost its mode {mode}.
        [Someone|A script|A deploy] changed the [mode|permissions] of {path} from {mode}.
        {path} [needs|requires|must have] [mode|permissions] {mode}.
        The permissions on {path} are [wrong|off] and [should|must] be {mode}.
        [Set|Put|Change] {path} back to mode {mode}.
        {service} [wants|expects|needs] mode {mode} on {path}.
        Wrong [mode|permissions] on {path}: {mode} is [needed|expected].
        The key {path} is no longer mode {mode}.
        Mode {mode} is [required|expected|needed] [for|on] {path}.
        {service} [rejects|refuses] {path} unless its mode is {mode}.
    """),
    "wrong_owner": _lines("""
        {path} [should|must] be owned by {service}.
        The owner of {path} [should|must|has to] be {service}.
        {path} changed owner and must [belong|go back] to {service}.
        {service} [no longer owns|does not own|should own] {path}.
        {path} has the wrong owner, it [should be|belongs to] {service}.
        The directory {path} is [not|no longer] owned by {service}.
        [Give|Return|Hand] ownership of {path} to {service}.
        A [restore|copy|script] changed the owner of {path} from {service} to {owner}.
        The user {service} [lost|needs] ownership of {path}.
        {path} is owned by {owner} [instead of|rather than|and not] {service}.
        Make {service} the owner of {path}[ again|].
        Wrong owner on {path}: it [should|must] belong to {service}.
    """),
    "runaway_process": _lines("""
        [Process|PID] {pid} is [eating|using|hogging|burning] [all the|the] CPU.
        A runaway {name} (pid {pid}) is [hogging|using all|maxing out] the CPU.
        The CPU is [maxed out|saturated] by [process|pid] {pid}.
        {name}, pid {pid}, is [stuck in a loop|spinning|out of control].
        [Stop|End|Get rid of] the runaway process {pid}.
        A stuck process, pid {pid}, [takes|uses] all the CPU.
        The [high|heavy] load comes from [process|pid] {pid}.
        [Process|PID] {pid} [has run away|went wild|is looping] and [pins|hogs] the CPU.
        {name} is spinning at full CPU as [process|pid] {pid}.
        All the CPU [goes to|is taken by] {name}, pid {pid}.
        There is a [runaway|spinning|stuck] process with pid {pid}.
        The runaway [hogging|eating] the CPU is [process|pid] {pid}.
    """),
    "stale_pid": _lines("""
        {path} is a [stale|leftover|dead] pid file.
        A crash left [the stale pid file|a stale|the old pid file] {path} behind.
        The pid file {path} [outlived its process|is left from a crash].
        A [stale|leftover] pid file, {path}, [blocks|is blocking] {service}.
        [Clear|Remove|Clean up] the [stale|old|leftover] pid file {path}.
        There is a [stale|leftover] pid file at {path}.
        {path} [names|points to] a process that [is gone|no longer exists|died].
        {service} [thinks it is running|will not start] because {path} is stale.
        An old pid file {path} is [in the way|still there].
        The pid file {path} is [stale|out of date|left over].
        {service} [crashed|died] and left {path} behind.
        Since the crash, {path} has been [stale|left over].
    """),
    "expired_cert": _lines("""
        The [certificate|TLS certificate|cert] for {domain} [has expired|expired|is expired].
        {domain} [has|serves|shows] an expired [certificate|cert].
        An expired certificate is [breaking|still on] {domain}.
        [Renew|Please renew|Replace] the expired [certificate|cert] [of|for] {domain}.
        [Nobody renewed|We forgot to renew] the [certificate|cert] for {domain}.
        The {domain} certificate [expired|ran out] [yesterday|last night].
        {domain} needs a [new|fresh|renewed] [certificate|TLS certificate].
        [Browsers|Clients] say the certificate of {domain} [has expired|is out of date].
        For {domain}, the [certificate|cert] is past its expiry date.
        Our [cert|certificate] [on|for] {domain} is [no longer valid|out of date].
        TLS [fails|is broken] on {domain}: its certificate expired.
        [Visitors|Users] of {domain} get an expired certificate [warning|error].
    """),
    "memory_hog": _lines("""
        [Process|PID] {pid} is [eating|using|hogging|leaking] [all the|most of the] [memory|RAM].
        A leaking {name} (pid {pid}) [took|has used up|holds] the [memory|RAM].
        The memory is [used up|exhausted] by [process|pid] {pid}.
        {name}, pid {pid}, [has a memory leak|keeps leaking memory].
        [Stop|End|Get rid of] the [memory hog|leaking process], pid {pid}.
        A leak in [process|pid] {pid} [takes|uses] all the [memory|RAM].
        The memory [leak|pressure] comes from [process|pid] {pid}.
        [Process|PID] {pid} [grew|swelled] until no [memory|RAM] was left.
        {name} is leaking [memory|RAM] as [process|pid] {pid}.
        All the [memory|RAM] [goes to|is taken by] {name}, pid {pid}.
        There is a [memory hog|leaking process] with pid {pid}.
        What is [hogging|eating] the [memory|RAM] is [process|pid] {pid}.
    """),
    "missing_directory": _lines("""
        The [directory|folder] {path} [is missing|does not exist|is gone].
        [Someone|A cleanup|A script] [deleted|removed] the [directory|folder] {path}.
        There is no {path} [directory|folder] any more.
        {service} [needs|expects|cannot find] the [directory|folder] {path}.
        [Create|Recreate|Bring back] the missing [directory|folder] {path}.
        A [directory|folder], {path}, [is missing|has gone missing].
        {path} [is missing|does not exist], and it should be a [directory|folder].
        [Nobody created|We forgot to create] the [directory|folder] {path}.
        The spool directory {path} [vanished|was never created].
        No such directory: {path}.
        The missing [directory|folder] is {path}.
        {service} is missing its [directory|folder] {path}.
    """),
    "blocked_port": _lines("""
        The firewall [blocks|is blocking|drops] port {port}.
        Port {port} is [blocked by|closed in|denied by] [the firewall|ufw].
        A firewall change [closed|blocked] port {port}.
        [Open|Allow|Unblock] port {port} in [the firewall|ufw].
        [Someone|A script] [removed|deleted] the firewall rule for port {port}.
        Traffic to port {port} is [blocked|dropped] by the firewall.
        ufw [does not allow|denies|no longer allows] port {port}.
        {service} needs port {port} [open|allowed] in the firewall.
        There is no [firewall|ufw] rule to allow port {port}.
        [Nobody opened|We forgot to open] port {port} in the firewall.
        [Requests|Connections] on port {port} [stop|die] at the firewall.
        Our firewall [keeps|has] port {port} [closed|blocked].
    """),
    "locked_account": _lines("""
        The account {user} [is|was|got] locked.
        [Too many|Failed] logins locked the [account|user] {user}.
        A [script|policy] locked the {user} account.
        [Unlock|Please unlock] the [account|user] {user}.
        [User|Account] {user} is locked [out|by mistake|by accident].
        The login of {user} [is|has been] locked.
        {service} logs in as {user}, [who is locked out|which is locked].
        [Someone|An admin] locked {user} [out|by mistake].
        There is a lock on the account [of |]{user}.
        {user} [has|is stuck with] a locked account.
        The locked [account|user] is {user}.
        By [mistake|accident], the user {user} [was|got] locked.
    """),
    "missing_package": _lines("""
        The [package|library] {package} [is missing|is not installed|was removed].
        [Someone|An upgrade|A cleanup] [removed|uninstalled] {package}.
        There is no {package} installed any more.
        {service} [needs|requires|depends on] the missing [package|library] {package}.
        [Install|Please install|Reinstall] the [package|library] {package}.
        A [package|library], {package}, [is missing|has gone missing].
        {package} [is not|is no longer|was never] installed.
        [Nobody installed|We forgot to install] {package}.
        The {package} package [vanished|got uninstalled].
        The missing [package|library] is {package}.
        {package} [has to|must|needs to] be installed[ again|].
        {service} is missing its [package|library] {package}.
    """),
}
"""Level 0: sentences that name the culprit, by fault."""

SYMPTOMS: Mapping[str, tuple[str, ...]] = {
    "web": _lines("""
        The [website|web server] is [down|offline|unreachable].
        nginx [will not start|fails to start|is down].
        [Nobody|No one] can [open|load] the website.
        [Our|The] website [stopped loading|broke|went down] [after a deploy|today|just now].
        nginx has been [down|failing|broken] since [the last edit|this morning|the deploy].
        [Visitors|Customers] say the website is [down|not loading].
        [I|We] cannot [reach|open|load] [the|our] website.
        Something is wrong with [nginx|the web server|the website].
        After the last change, nginx [is down|does not come up].
        [Every|Each] website on this [server|machine] [refuses connections|is dead].
        [Please fix|Bring back|Look at] [nginx|the website], it is [down|broken].
        Since [the deploy|this morning], nginx [keeps failing|has been offline].
    """),
    "disk": _lines("""
        The disk is [full|almost full|out of space].
        [Writes|Uploads|Saves] fail with "No space left on device".
        There is no [room|space] left on the disk.
        [We|I] [ran|have run|keep running] out of disk space.
        Something [filled|is filling|ate] the disk.
        The [server|machine] has no free disk space.
        Disk usage [is at|hit|reached] 100%.
        [I|We] cannot save [anything|files], the disk [is full|has no space].
        An alert says that disk space [is gone|ran out].
        [Please free|Free up|We need] some disk space.
        [Monitoring|The alert] [reports|shows] a full disk.
        Nothing can be [saved|written] because the disk [filled up|is full].
    """),
    "cpu": _lines("""
        The CPU is [at 100%|maxed out|pinned].
        The [server|machine] is [very slow|crawling|sluggish] and the [load|CPU load] is high.
        There is no CPU left for [anything|real work].
        Something is [eating|hogging|burning] the CPU.
        [CPU usage|The load average] [is through the roof|is very high|keeps climbing].
        The [server|machine] is under [heavy|high] CPU load.
        Everything is slow, the CPU is [busy|saturated|overloaded].
        [Monitoring|The alert] [reports|shows] high [CPU|CPU usage|load].
        An alert says that the CPU is [overloaded|saturated].
        [Please bring|Bring|Get] the CPU [load|usage] down.
        The fans are [loud|roaring] and the CPU never idles.
        Nothing runs [well|fast] because the CPU is [so busy|maxed out].
    """),
    "memory": _lines("""
        The [server|machine] is [out of|low on|short of] [memory|RAM].
        [Programs|Jobs|Things] fail with "Cannot allocate memory".
        There is no [memory|RAM] left for [anything|real work].
        Something is [eating|hogging|leaking] [memory|the RAM].
        [Memory|RAM] usage [is at 100%|is very high|keeps climbing].
        The [server|machine] has no free [memory|RAM].
        [We|I] [ran|have run|keep running] out of [memory|RAM].
        [Monitoring|The alert] [reports|shows] [low|almost no] free memory.
        An alert says that [memory|RAM] [is gone|ran out].
        [Please free|Free up|We need] some [memory|RAM].
        Everything is swapping, the [memory|RAM] is [full|used up].
        Nothing can start because the [memory|RAM] [filled up|is exhausted].
    """),
    "service": _lines("""
        {service} is [down|broken|failing|unavailable].
        The {service} [service|app] [is not working|is down|does not respond].
        [Nobody|No one] can [use|reach] {service}.
        [I|We|Users] cannot [reach|use|connect to] {service}.
        Something is wrong with {service}.
        [Customers|People] say that {service} is [not working|not responding].
        [Requests|Calls] to {service} [fail|time out|keep failing].
        {service} has been [down|failing|unreachable] [since noon|all morning|for an hour].
        An alert [fired|went off] for {service}.
        [Please fix|Look into|Can you check] {service}, it [is broken|does not work].
        [Monitoring|The alert] [reports|shows] {service} as [down|unhealthy].
        Since [the deploy|this morning], {service} [gives errors|does not answer].
        [Our|The] {service} [app|API|backend] [went down|quit working|keeps failing].
        [I|We] [get|keep getting] [errors|no answer] from {service}.
        The health check of {service} [fails|is red].
        There is [a problem|an outage|trouble] with {service}.
        Why is {service} [down|not responding|failing]?
        [I am|We are] having trouble [reaching|using] {service}.
    """),
}
"""Levels 1 to 3: what a user notices, by where one would look."""

OPENERS = _lines("""
    [Hi|Hello|Hey].
    [Help|Urgent]!
    Good [morning|evening].
    Quick [one|request]:
    [Bad news|Heads up]:
    Sorry to [bother you|interrupt].
    From [support|the help desk]:
    [Hi|Hello] [team|there],
    New [ticket|report]:
    [Ugh|Oh no|Oops].
    [FYI|Note]:
    [Hey|Dear] admin,
""")
CLOSERS = _lines("""
    [Please fix it|Please help].
    [Thanks|Thank you]!
    Could you [sort it out|deal with it]?
    Can you [help|take a look|fix it]?
    [It is urgent|Please hurry].
    [We need this fixed|This needs fixing] [soon|today].
    [Any ideas|What now]?
    [People|Users] are [waiting|complaining].
    [Much appreciated|Many thanks].
    [Sort it out|Handle it], please.
    [I am stuck|I have no idea what to do].
    Would you [mind fixing it|have a look]?
""")
KEEP = _lines("""
    [Leave|Please leave] {name} alone.
    Do not touch {name}.
    Whatever you do, spare {name}.
    [We|I] still need {name}.
    {name} [must|has to] stay.
    Be careful not to lose {name}.
""")
"""Level 2: what must survive, where a decoy looks as guilty as the culprit."""
HUNCHES = _lines("""
    [I|We] suspect {name}.
    Maybe {name} is to blame.
    It could be {name}, I guess.
    Last time it was {name}.
    Perhaps {name} did it.
    My guess is {name}.
""")
"""Level 2: a wrong guess."""

_CHOICE = re.compile(r"\[([^\]]*)\]")
_PIECE = re.compile(r"(\[[^\]]*\]|\{\w+\})")
_SLOTS = {
    "path": r"/[\w/.-]*\w",
    "name": r"[\w/.-]*\w",
    "pid": r"\d+",
    "port": r"\d+",
    "line": r"\d+",
    "mode": r"\d+",
    "domain": r"\w+\.\w+",
    "package": r"lib\w+",
}


def say(templates: Sequence[str], split: Split, rng: random.Random, slots: Mapping[str, object]) -> str:
    """One of the split's sentences, with its choices made and its slots filled."""
    return fill(rng.choice(share(templates, split)), rng, slots)


def fill(template: str, rng: random.Random, slots: Mapping[str, object]) -> str:
    return _CHOICE.sub(lambda choice: rng.choice(choice[1].split("|")), template).format_map(slots)


def pattern(template: str) -> re.Pattern[str]:
    """Matches every sentence that `template` can become, with a group for each slot."""

    def piece(text: str) -> str:
        if text.startswith("["):
            return "(?:" + "|".join(map(re.escape, text[1:-1].split("|"))) + ")"
        if text.startswith("{"):
            shape = _SLOTS.get(text[1:-1], r"\w[\w-]*")
            return rf"(?<![\w/])(?P<{text[1:-1]}>{shape})"
        return re.escape(text)

    return re.compile("".join(map(piece, _PIECE.split(template))))
