"""Result rows in; regressions, failure groups and pages out. Knows no database and no compiler."""
