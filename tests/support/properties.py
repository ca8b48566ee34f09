from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


def seeded(examples):
    options = settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    return lambda test: options(given(data=st.data())(test))
