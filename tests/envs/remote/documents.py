from hypothesis import strategies as st


def documents(words):
    """JSON values whose keys and strings are mostly the words that a parser looks for."""
    word = st.sampled_from(words.split())
    leaves = st.none() | st.booleans() | st.integers(-3, 3) | st.floats() | word | st.text(max_size=3)
    values = st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(word, inner, max_size=4), max_leaves=12
    )
    return st.dictionaries(word, values, max_size=4) | values
