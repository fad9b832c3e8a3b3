"""The manual's example, on a local Spark of its own. It runs first, and warms the shared JVM."""

from pyspark.sql import SparkSession

from tests.docs_code import run_example


def test_the_example_runs(jvm):
    assert SparkSession.getActiveSession() is None, "Run this file before the others."
    run_example("pyspark")
