"""Several learners in one run: how they meet, divide it, stay alike, and find that one is lost."""
