CREATE TABLE `mqrun_claims` (
  `digest` varbinary(32) NOT NULL,
  `holder` varbinary(255) NOT NULL,
  `ends_at` bigint(20) NOT NULL,
  PRIMARY KEY (`digest`)
) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
CREATE TABLE `mqrun_done` (
  `digest` varbinary(32) NOT NULL,
  `ends_at` bigint(20) NOT NULL,
  PRIMARY KEY (`digest`),
  KEY `mqrun_done_end` (`ends_at`)
) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
INSERT INTO `mqrun_done` VALUES
(0x2E91D9B2AC813428EBF3FAB7B8A9512B270845BFC810305804C9674032B7E61D,1798616215155);
CREATE TABLE `mqrun_messages` (
  `seq` bigint(20) NOT NULL AUTO_INCREMENT,
  `id` varbinary(255) NOT NULL DEFAULT replace(uuid(),'-',''),
  `topic` varbinary(255) NOT NULL,
  `tag` mediumblob DEFAULT NULL,
  `message_keys` mediumblob DEFAULT NULL,
  `properties` mediumblob DEFAULT NULL,
  `sent_at` bigint(20) NOT NULL DEFAULT (timestampdiff(MICROSECOND,'1970-01-01',utc_timestamp(3)) DIV 1000),
  `due_at` bigint(20) NOT NULL DEFAULT (timestampdiff(MICROSECOND,'1970-01-01',utc_timestamp(3)) DIV 1000),
  `last_error` mediumblob DEFAULT NULL,
  `failures` bigint(20) NOT NULL DEFAULT 0,
  `dead` int(11) NOT NULL DEFAULT 0,
  `leased_by` varbinary(255) DEFAULT NULL,
  `leased_until` bigint(20) NOT NULL DEFAULT 0,
  `body` longblob NOT NULL,
  PRIMARY KEY (`seq`),
  KEY `mqrun_messages_due` (`topic`,`dead`,`due_at`,`seq`),
  KEY `mqrun_messages_order` (`topic`,`dead`,`seq`),
  KEY `mqrun_messages_leased` (`topic`,`leased_by`)
) ENGINE=InnoDB AUTO_INCREMENT=6 DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
INSERT INTO `mqrun_messages` VALUES
(2,0x3746374341333346343045443439433242393030303030303030303036444634,0x72656C6561736564,NULL,0x6F2D32,NULL,1798357014688,1798357015152,0x746F6C6420746F5C6E646965,1,1,NULL,0,0x64656164),
(3,0x3036424330394246303430313434324339423035303030303030303046413241,0x72656C6561736564,NULL,0x6F2D33,NULL,1798357014707,1798357020155,0x746F6C6420746F206661696C,1,0,NULL,0,0x6661696C3A31),
(4,0x3641314537364133424536393434454541373132303030303030303032363432,0x72656C6561736564,NULL,0x6F2D31,NULL,1798357015341,1798357015346,NULL,0,0,NULL,0,0x636F7079),
(5,0x4436343946444244393439393430463638434335303030303030303035323630,0x72656C6561736564,0xE5B7B2E4BB98E6ACBE,0x6F2D34,0x7B22636F6C6F7572223A22726564227D,1798357015364,1798357015369,NULL,0,0,NULL,0,0x77616974696E67);
CREATE TABLE `mqrun_outbox` (
  `seq` bigint(20) NOT NULL AUTO_INCREMENT,
  `id` varbinary(255) NOT NULL DEFAULT replace(uuid(),'-',''),
  `topic` varbinary(255) NOT NULL,
  `tag` mediumblob DEFAULT NULL,
  `message_keys` mediumblob DEFAULT NULL,
  `properties` mediumblob DEFAULT NULL,
  `sent_at` bigint(20) NOT NULL DEFAULT (timestampdiff(MICROSECOND,'1970-01-01',utc_timestamp(3)) DIV 1000),
  `due_at` bigint(20) NOT NULL DEFAULT (timestampdiff(MICROSECOND,'1970-01-01',utc_timestamp(3)) DIV 1000),
  `last_error` mediumblob DEFAULT NULL,
  `broker` varbinary(255) NOT NULL,
  `exchange` varbinary(255) DEFAULT NULL,
  `routing_key` varbinary(255) DEFAULT NULL,
  `set_aside` int(11) NOT NULL DEFAULT 0,
  `body` longblob NOT NULL,
  PRIMARY KEY (`seq`),
  KEY `mqrun_outbox_order` (`broker`,`set_aside`,`seq`)
) ENGINE=InnoDB AUTO_INCREMENT=2 DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
INSERT INTO `mqrun_outbox` VALUES
(1,0x3832463230443034463535393434413738414145303030303030303044443444,0x72656C6561736564,NULL,0x6F2D35,NULL,1798357015386,1798357015395,NULL,0x666172,NULL,NULL,0,0x6B657074);
CREATE TABLE `mqrun_schema` (
  `version` bigint(20) NOT NULL,
  PRIMARY KEY (`version`)
) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
INSERT INTO `mqrun_schema` VALUES
(1);
