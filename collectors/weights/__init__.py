"""The strategies by which a learner's weights reach the acting policy."""
