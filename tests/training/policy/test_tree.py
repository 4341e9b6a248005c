import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from training.policy.tree.drafts import Drafter
from training.policy.tree.token_tree import Branch, TokenTree, attention_blocks, chunks

SEEDED = settings(derandomize=True, deadline=None, max_examples=150)
sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=10), min_size=1, max_size=10)


def prefixes(rows):
    return {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}


@SEEDED
@given(sequences)
def test_there_is_one_node_for_each_distinct_prefix(rows):
    tree = TokenTree()
    runs = [tree.insert(row) for row in rows]
    assert len(tree) == len(prefixes(rows)) == sum(map(len, runs))
    assert [[tree.tokens[node] for node in run.path] for run in runs] == rows
    assert [tree.find(row) for row in rows] == [run.path for run in runs]


@SEEDED
@given(sequences, st.integers(1, 20), st.sampled_from([0, 30, 10**6]))
def test_each_node_is_computed_once_after_its_ancestors_and_sees_only_them(rows, size, overhead):
    tree = TokenTree()
    runs = [tree.insert(row) for row in rows]
    ancestors = {node: set(run.path[: depth + 1]) for run in runs for depth, node in enumerate(run.path)}
    computed = []
    for chunk in chunks(runs, size):
        nodes = [node for run in chunk for node in run.nodes]
        computed += nodes
        seen = [set(keys[np.flatnonzero(row)]) for keys, mask in attention_blocks(chunk, overhead) for row in mask]
        assert len(nodes) <= size
        assert seen == [ancestors[node] for node in nodes]
        assert set().union(*seen) <= set(computed)
    assert sorted(computed) == list(range(len(tree)))


@SEEDED
@given(sequences, sequences, sequences)
def test_freed_nodes_are_used_again_and_kept_ones_stay_put(kept, dropped, later):
    tree = TokenTree()
    paths = [tree.insert(row).path for row in kept + dropped][: len(kept)]
    tree.keep({node for path in paths for node in path})
    runs = [tree.insert(row) for row in later]
    assert [tree.find(row) for row in kept] == paths
    assert sum(map(len, runs)) == len(prefixes(later) - prefixes(kept))
    assert [[tree.tokens[node] for node in run.path] for run in runs] == later
    assert len(tree.tokens) == max(len(prefixes(kept + dropped)), len(prefixes(kept + later)))


def test_a_draft_follows_earlier_replies_then_copies_from_the_context():
    drafter = Drafter()
    for name in range(100, 160, 3):
        words = [name, name + 1, name + 2]
        drafter.learn([9, *words, 8, 1, 2, 3, 4, 9, *words, 5, 6], start=6)
    assert drafter.guess([9, 50, 51, 52, 8, 1], 0.3, 20)[:7] == [2, 3, 4, 9, 50, 51, 52]
    assert drafter.guess([9, 50, 51, 52, 8, 1], 0.3, 2) == [2, 3]


@settings(SEEDED, max_examples=50)
@given(sequences, sequences)
def test_a_restored_drafter_guesses_the_same(replies, contexts):
    drafter = Drafter()
    for reply in replies:
        drafter.learn([7, *reply], 1)
    restored = Drafter.restored(drafter.state())
    assert all(restored.guess(ids, 0.05, 8) == drafter.guess(ids, 0.05, 8) for ids in contexts)


@SEEDED
@given(sequences, sequences, st.lists(st.integers(0, 2), max_size=3))
def test_a_branch_keeps_its_replys_path_through_wrong_guesses(growth, neighbours, guess):
    tree, neighbour, branch, ids, on_device = TokenTree(), Branch(0), Branch(1), [], []
    neighbour.path, neighbour.matched = tree.insert(neighbours[0]).path, len(neighbours[0])
    branch.start_beside(growth[0], neighbour, neighbours[0])
    assert branch.path == tree.find(growth[0])
    for tokens in growth:
        ids += tokens
        assert branch.follow(tree, ids) == tree.find(ids)
        assert on_device[: branch.sent] == branch.path[: branch.sent]
        on_device = tree.insert(ids + guess).path
        branch.path, branch.matched, branch.sent = list(on_device), len(ids), len(on_device)
