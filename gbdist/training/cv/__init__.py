"""Cross-validation: a fit for each fold, with one decision to stop."""
