"""The bank against a plain list, under any order of everything that can happen to it."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import dynbuffer
from dynbuffer import MemoryBank
from dynbuffer._bank.policies import reservoir_slots


class BankAndList(RuleBasedStateMachine):
    @initialize(
        max_rows=st.none() | st.integers(1, 30),
        policy=st.sampled_from(["fifo", "reservoir"]),
        seed=st.integers(0, 3),
        width=st.integers(1, 2),
    )
    def start(self, max_rows, policy, seed, width):
        self.bank = MemoryBank(max_rows, policy, seed=seed)
        self.seed = seed
        self.width = width
        self.list = []
        self.seen = 0
        self.next = 0
        self.held = []

    def add(self, values):
        limit = self.bank.max_rows
        for value in values:
            if limit is None or len(self.list) < limit:
                self.list.append(value)
            elif self.bank.policy == "fifo":
                self.list = [*self.list[1:], value]
            else:
                for slot in reservoir_slots(self.seed, self.seen, 1, limit):
                    self.list[slot] = value
            self.seen += 1

    def check(self, rows, expected):
        assert len(rows) == len(expected)
        if expected:
            assert rows.shape[1:] == (self.width,)
            assert rows[:, 0].tolist() == rows[:, -1].tolist() == expected

    @rule(counts=st.lists(st.integers(0, 5) | st.integers(0, 35), min_size=1, max_size=4))
    def append(self, counts):
        for count in counts:
            values = torch.arange(self.next, self.next + count)
            self.next += count
            self.bank.append(values[:, None].expand(count, self.width), ids=values.double())
            self.add(values.tolist())

    @rule()
    def append_own_rows(self):
        if self.list:
            self.bank.append(self.bank.rows[:3], ids=self.bank["ids"][:3])
            self.add(self.list[:3])

    @rule()
    def append_wrong_rows(self):
        if self.list:
            with pytest.raises(ValueError, match="holds rows"):
                self.bank.append(torch.ones(2, self.width).long(), ids=torch.ones(2).int())

    @rule()
    def read(self):
        self.check(self.bank.rows, self.list)
        if self.list:
            assert self.bank["ids"].tolist() == self.list

    @rule(data=st.data())
    def keep(self, data):
        indices = data.draw(st.permutations(range(len(self.list))))
        if self.bank.policy == "fifo":  # A reservoir with a gap starts again.
            indices = indices[::2]
        self.bank.keep(indices)
        self.list = [self.list[index] for index in indices]

    @rule(through_state=st.booleans())
    def hold(self, through_state):
        rows = self.bank.state_dict()["rows"] if through_state else self.bank.rows[:]
        self.held.append((rows, list(self.list)))

    @rule()
    def let_go(self):
        del self.held[:1]

    @rule()
    def clear(self):
        self.bank.clear()
        self.list = []
        self.seen = 0

    @rule(assign=st.booleans())
    def resume(self, assign):
        file = io.BytesIO()
        torch.save(self.bank.state_dict(), file)
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        self.bank = MemoryBank(self.bank.max_rows, self.bank.policy, seed=99)
        self.bank.load_state_dict(state, assign=assign)
        self.held.append((state["rows"], list(self.list)))

    @rule()
    def fail_to_load(self):
        with pytest.raises(RuntimeError, match="surplus"):
            dynbuffer.load_state_dict(self.bank, MemoryBank().state_dict() | {"surplus": 1})

    @rule(
        clone=st.sampled_from([copy.copy, copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
    )
    def go_on_with_a_copy(self, clone):
        original = self.bank
        self.bank = clone(self.bank)
        original.append(torch.full((40, self.width), -1), ids=torch.ones(40).double())

    @invariant()
    def agrees(self):  # Without a read, which would hide what only unread appends do.
        assert len(self.bank) == len(self.list)
        for rows, expected in self.held:
            self.check(rows, expected)

    def teardown(self):
        if hasattr(self, "bank"):
            self.read()


TestBankAndList = BankAndList.TestCase
TestBankAndList.settings = settings(max_examples=120, stateful_step_count=30)
