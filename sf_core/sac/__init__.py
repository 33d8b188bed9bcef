"""Soft Actor-Critic, which learns from a replay buffer and so needs few steps."""
