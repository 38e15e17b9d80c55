CREATE TABLE bookings (order_id VARCHAR(64), item VARCHAR(64), amount BIGINT);
