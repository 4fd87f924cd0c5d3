def q_losses(job, data):
    """The losses, the TD errors and the Q-values that a job of DQN or R2D2 finds for a batch."""
    terms, values = job.terms(data)
    return terms["loss"], terms["td_error"], values
