id: HalfCheetah-v5
