"""The Light-Dark task of Lee, Cai and Hsu (2021), with a planner whose macro-actions are the agent's actions."""
