"""Operations on stored cases."""
