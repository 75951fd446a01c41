"""Clients that move money between accounts, and the proof that each step applied once."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tensord as td
from servers import wait_until

ACCOUNTS, OPENING = 6, 1000
# The three variables' sizes take the three ways into the store: inline, whole, and by patches.
MIRROR, ROWS = 1024, 4096


def opening_state():
    return {
        "clock": np.int64(0),
        **{account: np.int64(OPENING) for account in range(ACCOUNTS)},
        "mirror": np.zeros(MIRROR, np.int64),
        "ledger": np.zeros((ROWS, 8), np.int64),
    }


@td.function(static=["source", "target"])
def transfer(s, source, target, amount, row):
    s[source] -= amount
    s[target] += amount
    s["clock"] += 1
    s["mirror"] += amount
    s["ledger"] = s["ledger"].at[row].add(amount)
    return s["clock"], td.stack([s[account] for account in range(ACCOUNTS)])


@td.function
def audit(s):
    total = td.add_n([s[account] for account in range(ACCOUNTS)])
    return s["clock"], total, td.sum(s["ledger"][:, 0]) - s["mirror"][-1]


class Bank:
    """One session, with a trader for each address. They trade for the length of a `with` block."""

    def __init__(self, name, addresses):
        self.name, self._addresses = name, addresses
        # While set, a step may fail as unavailable, and may then have applied or not.
        self.allows_outage = False
        self.history, self.in_doubt = [], []
        self._latest, self._stop = 0, threading.Event()
        self._answers = [0] * len(addresses)

    def __enter__(self):
        with td.connect(self._addresses[0]) as client:
            client.session(self.name).update(opening_state())
        self._pool = ThreadPoolExecutor(len(self._addresses))
        self._traders = [self._pool.submit(self._trade, *x) for x in enumerate(self._addresses)]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for trader in self._traders:
            trader.result()

    def let_trade(self, rounds):
        """Waits until each trader has had this many more rounds without an error."""
        goals = [answers + rounds for answers in self._answers]
        wait_until(
            lambda: (
                all(n >= goal for n, goal in zip(self._answers, goals, strict=True))
                or any(trader.done() for trader in self._traders)
            )
        )
        for trader in self._traders:
            assert not trader.done(), trader.exception()

    def _trade(self, number, address):
        rng = random.Random(number)
        with td.connect(address) as client:
            s = client.session(self.name, compile=("auto", "never")[number % 2])
            while not self._stop.is_set():
                moves = [
                    (*rng.sample(range(ACCOUNTS), 2), rng.randrange(1, 100), rng.randrange(ROWS))
                    for _ in range(rng.choice([1, 1, 8]))
                ]
                doubts = len(self.in_doubt)
                self._round(s, moves)
                if len(self.in_doubt) > doubts:
                    self._stop.wait(0.1)
                else:
                    self._answers[number] += 1

    def _round(self, s, moves):
        # What any trader has been told by now, no later answer may fall behind.
        latest, futures = self._latest, []
        for move in moves:
            with self._outage(move):
                if len(moves) == 1:
                    latest = self._note(move, transfer(s, *move), latest)
                else:
                    futures.append((move, transfer.submit(s, *move)))
        for move, future in futures:
            with self._outage(move):
                latest = self._note(move, future.result(), latest)
        with self._outage(None):
            latest = max(latest, self._latest)
            clock, total, difference = map(int, audit(s))
            assert (total, difference) == (ACCOUNTS * OPENING, 0)
            assert clock >= latest

    def _note(self, move, result, latest):
        clock = int(result[0])
        assert clock > latest
        self.history.append((clock, move, result[1].numpy()))
        self._latest = max(self._latest, clock)
        return clock

    @contextlib.contextmanager
    def _outage(self, move):
        try:
            yield
        except td.UnavailableError:
            if not self.allows_outage:
                raise
            self.in_doubt.append(move)

    def check(self, client):
        """Replays the answered steps. A gap between them must be filled by steps in doubt."""
        final = {name: t.numpy() for name, t in client.session(self.name).items()}
        answered = {clock: (move, balances) for clock, move, balances in self.history}
        assert len(answered) == len(self.history)
        rest = opening_state()
        for move, _ in answered.values():
            _apply(rest, move)
        # Each step leaves its amount in its row of the ledger, which shows those that applied.
        unanswered = _explain(final["ledger"][:, 0] - rest["ledger"][:, 0], self.in_doubt)
        for move in unanswered:
            _apply(rest, move)
        assert max(answered) <= final["clock"] == len(answered) + len(unanswered)
        for clock, (move, balances) in answered.items():
            if clock == 1 or clock - 1 in answered:
                before = answered[clock - 1][1] if clock > 1 else np.full(ACCOUNTS, OPENING)
                change = np.zeros(ACCOUNTS, np.int64)
                change[[move[0], move[1]]] = -move[2], move[2]
                assert balances.tolist() == (before + change).tolist()
        np.testing.assert_equal(final, rest)


def _apply(state, move):
    source, target, amount, row = move
    state[source] -= amount
    state[target] += amount
    state["clock"] += 1
    state["mirror"] += amount
    state["ledger"][row] += amount


def _explain(surplus, in_doubt):
    """The steps in doubt that add up to each row's surplus, each at most once."""
    found = []
    for row in np.flatnonzero(surplus):
        moves = [move for move in in_doubt if move and move[3] == row]
        subsets = (c for n in range(len(moves)) for c in itertools.combinations(moves, n + 1))
        fitting = [c for c in subsets if sum(move[2] for move in c) == surplus[row]]
        assert fitting, f"a step on row {row} was lost or doubled"
        found += fitting[0]
    return found
